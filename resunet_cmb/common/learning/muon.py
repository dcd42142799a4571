"""Muon (Jordan et al. 2024) for convolutions. Keras's own leaves their kernels to Adam."""

from typing import Any

import keras
from keras import ops


class ConvolutionMuon(keras.optimizers.Muon):
    """Steps each kernel along the nearest orthogonal matrix to its momentum, [taps × in, out].

    A sky's power spans many decades, and so do the gradient's singular values. Adam follows the
    loudest, and this follows all alike. Other weights get Adam.
    """

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        if len(variable.shape) != 4 or variable.shape[-1] == 1:
            super().update_step(gradient, variable, learning_rate)
            return
        momentum = self.momentums[self._get_variable_index(variable)]
        self.assign(momentum, self.momentum * momentum + gradient)
        ahead = ops.reshape(gradient + self.momentum * momentum, (-1, variable.shape[-1]))
        step = self.lr_adjust(self.zeropower_via_newtonschulz5(ahead, self.ns_steps))
        self.assign_sub(variable, learning_rate * ops.reshape(step, variable.shape))
