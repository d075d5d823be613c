"""The oracles: each library's own forward pass, one whole pass per pair, with tokens put in by hooks."""

from contextlib import ExitStack
from unittest import mock

import torch
from torch.nn import functional as F

from elip.backbones import load_with_library_model
from elip.model.pooling import PROMPT_SCALES


class Plain:
    def __init__(self, name):
        self.backbone, self.model = load_with_library_model(name)
        model = self.model
        self.is_open_clip = hasattr(model, "visual")
        self.is_blip2 = hasattr(model, "qformer")
        if not self.is_open_clip:
            self.blocks = model.vision_model.encoder.layers
        else:
            self.blocks = (
                model.visual.trunk.blocks if hasattr(model.visual, "trunk") else model.visual.transformer.resblocks
            )
        self.num_class_tokens = len(self.backbone.stem.prefix)

    def normalize(self, pixels):
        preprocessing = self.backbone.spec.preprocessing
        return ((pixels / 255 - torch.tensor(preprocessing.mean)) / torch.tensor(preprocessing.std)).permute(0, 3, 1, 2)

    def blip2(self, pixels, texts, match):
        tokens = self.backbone.tokenize(texts)
        return self.model(
            self.normalize(pixels), tokens, (tokens != 0).long(), use_image_text_matching_head=match, return_dict=True
        )

    def images(self, pixels):
        """[images, vectors, D]"""
        if self.is_blip2:
            return self.blip2(pixels, ["one"], match=False).image_embeds
        x = self.normalize(pixels)
        features = self.model.encode_image(x) if self.is_open_clip else self.model.get_image_features(x).pooler_output
        return F.normalize(features, dim=-1)[:, None]

    def texts(self, texts):
        if self.is_blip2:
            size = self.backbone.spec.preprocessing.size
            return self.blip2(torch.zeros(1, size, size, 3), texts, match=False).text_embeds
        tokens = self.backbone.tokenize(texts)
        features = (
            self.model.encode_text(tokens) if self.is_open_clip else self.model.get_text_features(tokens).pooler_output
        )
        return F.normalize(features, dim=-1)

    def pair(self, pixels, text, prompts, attention, layer):
        """One pair's score: the cosine, or for BLIP-2 the match logit minus the other."""
        with ExitStack() as hooks:
            (self._insert if attention == "full" else self._insert_masked)(hooks, prompts[None], layer)
            if self.is_blip2:
                no_match, match = self.blip2(pixels[None], [text], match=True).logits_per_image[0]
                return match - no_match
            image = self.images(pixels[None])[0, 0]
        return image @ self.texts([text])[0]

    def scores(self, pixels, texts, prompts, attention, layer):
        """[texts, images]. `attention` may also be `pooling`, the default design."""
        pairs = [
            self.pooled_pair(image, text, *(own * torch.tensor(PROMPT_SCALES)[:, None]))
            if attention == "pooling"
            else self.pair(image, text, own, attention, layer)
            for text, own in zip(texts, prompts, strict=True)
            for image in pixels
        ]
        return torch.stack(pairs).view(len(texts), -1)

    def pooled_pair(self, pixels, text, to_query, to_row):
        """One pair's score, with vectors [W] added to the pooling layer's scaled query and to its attention's output.

        It changes the biases of the library's own layers, which does the same for the one row that is read.
        """
        model, is_siglip = self.model, not self.num_class_tokens
        if is_siglip and self.is_open_clip:
            pool = model.visual.trunk.attn_pool
            query, output, scale = (pool.q, "bias"), (pool.proj, "bias"), 1
        elif is_siglip or self.is_open_clip:
            attention = model.vision_model.head.attention if is_siglip else self.blocks[-1].attn
            query, output = (attention, "in_proj_bias"), (attention.out_proj, "bias")
            scale = 1 if is_siglip else self.blocks[-1].ls_1.gamma
            to_query = F.pad(to_query, (0, 2 * len(to_query)))
        else:
            attention = self.blocks[-1].self_attn
            query, output, scale = (attention.q_proj, "bias"), (attention.out_proj, "bias"), 1
        head_size = self.backbone.stem.width // self.backbone.blocks[-1].num_heads
        with ExitStack() as changes:
            for (layer, name), shift in ((query, to_query * head_size**0.5), (output, to_row / scale)):
                changes.enter_context(mock.patch.dict(layer._parameters, {name: getattr(layer, name) + shift}))
            return self.images(pixels[None])[0, 0] @ self.texts([text])[0]

    def _insert(self, hooks, prompts, layer):
        """As the authors do it: after the first token."""

        def insert(_, args):
            return torch.cat([args[0][:, :1], prompts, args[0][:, 1:]], 1), *args[1:]

        def remove(_, args, x):
            return torch.cat([x[:, :1], x[:, 1 + prompts.shape[1] :]], 1)

        hooks.enter_context(self.blocks[layer].register_forward_pre_hook(insert))
        if self.is_blip2:
            hooks.enter_context(self.blocks[-1].register_forward_hook(remove))

    def _insert_masked(self, hooks, prompts, layer):
        """The ordinary tokens, then the pair's own class token and prompts, under a mask."""
        classes, ordinary = self.num_class_tokens, len(self.backbone.stem.positions)
        total = ordinary + classes + prompts.shape[1]
        mask = torch.zeros(total, total)
        mask[:ordinary, ordinary:] = -torch.inf
        mask[ordinary:, :classes] = -torch.inf

        def before(block, args, kwargs):
            x = args[0]
            if block is self.blocks[layer]:
                x = torch.cat([x, x[:, :classes], prompts], 1)
            if self.is_open_clip:
                return (x,), {"attn_mask": mask}
            return (x, mask[None, None]), {}

        def after(_, args, x):
            return x[:, ordinary:] if classes else x

        for block in self.blocks[layer:]:
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
        hooks.enter_context(self.blocks[-1].register_forward_hook(after))
