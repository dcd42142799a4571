"""The ResUNet's building blocks, for the paper's network and the guided network's head."""

from dataclasses import dataclass

from keras import KerasTensor, layers


@dataclass(frozen=True)
class ResidualBlocks:
    """Makes blocks with one kernel size and dropout rate. The defaults are the paper's."""

    kernel: int = 5
    dropout: float = 0.3
    momentum: float = 0.99  # of the batch norms' running statistics

    def block(
        self,
        x: KerasTensor,
        filters: int,
        *,
        stride: int = 1,
        up: bool = False,
        first: bool = False,
        last: bool = False,
    ) -> KerasTensor:
        """Dropout (unless `first`), convolution, SELU (unless `last`) and batch norm."""
        if up:
            x = layers.UpSampling2D()(x)
        if self.dropout and not first:
            x = layers.Dropout(self.dropout)(x)
        activation = None if last else "selu"
        x = layers.Conv2D(filters, self.kernel, stride, "same", activation=activation)(x)
        return layers.BatchNormalization(momentum=self.momentum)(x)

    def add_shortcut(
        self, x: KerasTensor, source: KerasTensor, *, stride: int = 1, up: bool = False
    ) -> KerasTensor:
        """Add `source` after batch norm, and a 1×1 convolution if its shape differs."""
        if up:
            source = layers.UpSampling2D()(source)
        if stride > 1:
            # The same function as a strided 1×1 convolution, whose gradient crashes oneDNN.
            source = layers.MaxPooling2D(1, stride)(source)
        if up or stride > 1 or source.shape[-1] != x.shape[-1]:
            source = layers.Conv2D(x.shape[-1], 1)(source)
        return layers.Add()([x, layers.BatchNormalization(momentum=self.momentum)(source)])
