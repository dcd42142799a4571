import functools
import hashlib
import http.server
import pickle
import threading

import healpy as hp
import numpy as np
import pytest

from resunet_cmb.common.geometry import Healpix
from resunet_cmb.common.theory import run_camb
from skyreconnet import masks, skies
from skyreconnet.diffusive import DiffusiveFill
from skyreconnet.network.strips import pixel_places, tile_pixels
from skyreconnet.spectra import auto_spectra


def test_the_expansion_matches_camb_far_from_its_centre():
    offsets = np.array([2.0, -1.5, 1.0, -2.0, 1.5, -1.0])
    direct = run_camb(skies.cosmology_at(offsets), 1535, 1)["tt_lensed"]
    np.testing.assert_allclose(skies.temperature_spectrum(offsets, 1535), direct, rtol=0.005)


def test_a_sky_has_its_spectrum_beam_and_noise():
    sphere, observation = Healpix(64), skies.Viewing(pixel_noise=20.0)
    sky, cl = skies.numbered_sky(sphere, observation, 0, skies.TEST, 0)
    measured = hp.anafast(sky, lmax=128)
    np.testing.assert_allclose(auto_spectra(sphere, sky)[0], measured, rtol=1e-6)
    expected = cl[:129] * hp.gauss_beam(np.deg2rad(0.92), 128) ** 2 + 400 * hp.nside2pixarea(64)
    ratio = np.average(measured[2:] / expected[2:], weights=np.arange(2, 129))
    assert ratio == pytest.approx(1, abs=0.035)


def test_a_miniature_has_the_same_steps_from_pixel_to_pixel():
    def step(nside, shrink):
        sphere = Healpix(nside)
        sky, _ = skies.numbered_sky(sphere, skies.Viewing(shrink=shrink), 0, skies.TEST, 0)
        return np.std(sky - sky[sphere.neighbours(np.arange(sphere.size))[:, 0]])

    assert step(32, 2) == pytest.approx(step(64, 1), rel=0.03)


def test_dataset_skies_depend_on_seed_and_number_alone():
    header, make = skies.dataset_recipe(nside=8, count=5, seed=3)
    assert pickle.dumps(make)
    assert header.shapes == {"t": make(0)["t"].shape}
    np.testing.assert_array_equal(
        make(4)["t"], skies.dataset_recipe(nside=8, count=9, seed=3)[1](4)["t"]
    )
    assert np.std(make(4)["t"] - make(3)["t"]) > 10


@pytest.mark.parametrize(("name", "hidden"), [("circles", 0.21), ("galactic", 0.22)])
def test_masks_hide_what_the_papers_do(name, hidden):
    shares = [1 - masks.named_mask(name, Healpix(64), seed).mean() for seed in range(10)]
    assert np.mean(shares) == pytest.approx(hidden, abs=0.015)


@pytest.mark.parametrize("halo", [0, 4])
def test_strips_cover_the_sky_without_a_seam(halo):
    strips = tile_pixels(Healpix(16), halo)
    assert strips.shape == (4, 48 + 2 * halo, 16 + 2 * halo)
    np.testing.assert_array_equal(strips.ravel()[pixel_places(Healpix(16), halo)], np.arange(3072))
    vectors = np.stack(hp.pix2vec(16, strips), axis=-1)
    along = np.linalg.norm(np.diff(vectors[:, :, halo : halo + 16], axis=1), axis=-1)
    across = np.linalg.norm(np.diff(vectors[:, halo : halo + 48], axis=2), axis=-1)
    assert max(along.max(), across.max()) < 1.5 * hp.nside2resol(16)


def test_the_diffusive_fill_is_the_mean_of_its_neighbours():
    sphere = Healpix(8)
    seen = masks.named_mask("galactic", sphere, 0)
    filled = DiffusiveFill(sphere, seen)(np.random.default_rng(0).normal(size=768))
    around = hp.get_all_neighbours(8, np.flatnonzero(~seen))
    np.testing.assert_allclose(filled[~seen], np.mean(filled[around], 0, where=around >= 0))


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The file that a server on this machine gives as Planck's mask."""
    (tmp_path / "site").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(
            masks, "PLANCK_MASK_URL", f"http://127.0.0.1:{server.server_port}/m.fits"
        )
        monkeypatch.setenv("RESUNET_CMB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tmp_path / "site" / "m.fits"
        server.shutdown()


def test_plancks_mask_is_fetched_once_and_a_bad_download_is_not_kept(served, monkeypatch):
    with pytest.raises(ValueError, match="pass the file as"):
        masks.named_mask("planck", Healpix(8), 0)
    served.write_text("<html>Please log in</html>")
    with pytest.raises(ValueError, match="checksum is wrong"):
        masks.named_mask("planck", Healpix(8), 0)
    seen = masks.named_mask("galactic", Healpix(8), 0)
    fine = hp.ud_grade(seen.astype(float), 32, order_out="NESTED")
    hp.write_map(served, fine, nest=True, overwrite=True)
    monkeypatch.setattr(masks, "PLANCK_MASK_HASH", hashlib.sha256(served.read_bytes()).hexdigest())
    np.testing.assert_array_equal(masks.named_mask("planck", Healpix(8), 0), seen)
    served.unlink()
    np.testing.assert_array_equal(masks.named_mask("planck", Healpix(8), 0), seen)
