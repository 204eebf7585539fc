from cilref.learners import Finetune


class Mine(Finetune):
    """Its f-string is one that versions of Python spell differently."""

    weight = 1.0

    def loss(self, x, y, step):
        loss, logits = super().loss(x, y, step)
        assert loss.isfinite(), f"{vars(step)['index']}"
        return self.weight * loss, logits
