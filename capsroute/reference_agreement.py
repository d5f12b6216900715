"""Routing by agreement in plain PyTorch, for any device. Logits and couplings are [B, J, I].

With shared weights the votes are never formed: s_j = W_j (c_j U) and b_j = U (W_j^T a_j), where a_j
is the sum of the earlier v_j.
"""

import torch
from torch import Tensor

from capsroute.definition import squash
from capsroute.options import AgreementOptions, Extras


class Reference:
    def __init__(
        self, inputs: Tensor, W: Tensor | None, J: int, extras: Extras, options: AgreementOptions
    ) -> None:
        """`inputs` and W are as in `AgreementCall`."""
        (logits, mask, output_mask, weights), self.options = extras, options
        self.shape = inputs.shape[0], J, inputs.shape[1]
        self.present = None if mask is None else mask[:, None]
        if mask is not None:
            inputs = inputs.where(
                mask[..., None, None] if inputs.dim() == 4 else mask[..., None], 0
            )
            weights = None if weights is None else weights.where(mask, 0)
        if W is not None and W.dim() == 4:
            inputs, W = torch.einsum("ijdk,bik->bijd", W, inputs), None
        if inputs.dim() == 4:
            inputs = inputs.transpose(1, 2).contiguous()
        if output_mask is not None:
            outputs = output_mask[..., None]
            self.present = outputs if self.present is None else self.present & outputs
            inputs = inputs.where(outputs[..., None], 0) if inputs.dim() == 4 else inputs
        self.inputs, self.W = inputs, W
        self.initial = None if logits is None else logits.transpose(-1, -2)
        self.weights = None if weights is None else weights[:, None]

    def weighted_sum(self, c: Tensor) -> Tensor:
        """s_j = the sum over i of c_ij vote_ij."""
        if self.inputs.dim() == 4:
            return (c[:, :, None] @ self.inputs)[:, :, 0]
        pooled = c @ self.inputs
        return pooled if self.W is None else torch.einsum("bjk,jdk->bjd", pooled, self.W)

    def agreement(self, a: Tensor) -> Tensor:
        """vote_ij . a_j"""
        columns = self.inputs.transpose(-1, -2)  # The older ONNX exporter lacks `mT`.
        if self.inputs.dim() == 4:
            return (a[:, :, None] @ columns)[:, :, 0]
        return (a if self.W is None else torch.einsum("bjd,jdk->bjk", a, self.W)) @ columns

    def couplings(self, a: Tensor | None) -> Tensor:
        """Without an a, in the first iteration, the softmax is of as few numbers as differ."""
        b = self.inputs.new_zeros(1, *self.shape[1:]) if a is None else self.agreement(a)
        if self.options.detach:
            b = b.detach()
        if self.initial is not None:
            b = b + self.initial
        if self.present is not None:
            b = b.where(self.present, torch.finfo(b.dtype).min)
        c = b.softmax(1 if self.options.softmax_over == "outputs" else 2)
        for factor in (self.present, self.weights):
            c = c if factor is None else c * factor
        return c.expand(self.shape)

    def route(self) -> tuple[Tensor, Tensor]:
        """The result, and the last couplings."""
        options, a = self.options, None
        for iteration in range(options.iterations):
            c = self.couplings(a)
            s = self.weighted_sum(c)
            v = squash(s, constant=options.squash_constant)
            if iteration + 1 < options.iterations:
                a = v if a is None else a + v
        return (v if options.squash_output else s).contiguous(), c
