"""From Q and U on one flat patch to α, κ, τ and E: the interface, and its three kinds."""
