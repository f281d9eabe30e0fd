"""Follow the smoothed loss and the size of the weights, and finish early: a callback in a file of your own.

etude train gpt data.train=my.txt 'callbacks=[{name: examples/good_enough.py:GoodEnough, loss: 3.5}]'
"""

import math

from etude.extend import Callback


class GoodEnough(Callback):
    loss: float = 0.0
    """Finish once the smoothed training loss is below this."""
    smoothing: float = 0.9

    def after_step(self, run, metrics):
        loss = metrics["loss"]
        if math.isfinite(loss):
            before = self.state.get("smoothed", loss)
            self.state["smoothed"] = smoothed = self.smoothing * before + (1 - self.smoothing) * loss
            run.log(smoothed_loss=smoothed)
            if smoothed < self.loss:
                run.finish()

    def after_validation(self, run, metrics):
        run.log(weight_norm=math.hypot(*run.weight_norms().values()))
