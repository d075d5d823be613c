"""The baseline: the paper's loops, one whole pass of open_clip's own ViT per pair.

It is given every advantage that leaves the loop's shape alone. Its weights are cast once, in place of
autocast, and it gets decoded pixels and text features for free, where the authors decode per query.
"""

import torch
from torch.nn import functional as F


class ReferenceLoop:
    def __init__(self, clip, mapper, device, dtype):
        self.visual = clip.visual.to(device, dtype)
        self.mapper = mapper.to(device, dtype)
        self.dtype = dtype
        self.optimizer = torch.optim.AdamW(self.mapper.parameters(), fused=True)

    def scores(self, images, texts):
        """Row by row: image n, prompted by text n, against text n. The mapper runs inside every pass."""
        prompts = self.mapper(texts.to(self.dtype))

        def insert(_, arguments):
            (x,) = arguments
            return torch.cat([x[:, :1], prompts, x[:, 1:]], 1)

        with self.visual.transformer.register_forward_pre_hook(insert):
            features = self.visual(images.to(self.dtype))
        return (F.normalize(features.float(), dim=-1) * texts).sum(1)

    def train_on_image(self, image, texts):
        """One turn of the training loop: an image repeated for all the batch's texts, forward and backward.

        The authors hold every turn's activations until one backward pass. That is the same arithmetic, in
        more memory than a small machine has.
        """
        self.scores(image.expand(len(texts), -1, -1, -1), texts).sum().backward()

    @torch.no_grad()
    def rerank(self, text, images, batch_size):
        """One query against its candidates."""
        return torch.cat([self.scores(batch, text.expand(len(batch), -1)) for batch in images.split(batch_size)]).cpu()
