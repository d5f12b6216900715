"""The recurrent translator: a bidirectional GRU, and a conditional GRU decoder with attention."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from mmt_models.models.base import Batch, DataSpec, EncoderOut, Losses, Model, State
from mmt_models.models.layers import masked_mean, sentence_losses
from mmt_models.models.settings import Probability, Settings, Size, section


@dataclass(frozen=True)
class RecurrentSettings:
    embedding_size: Size = 256
    hidden_size: Size = 256
    init: Literal["gaussian", "orthogonal", "scaled"] = "gaussian"
    dropout: Probability = 0.0
    label_smoothing: Probability = 0.0


def gru(inputs: Tensor, recurrent: Tensor, h: Tensor) -> Tensor:
    """One step, from the input's and the state's terms of r, u and n side by side."""
    (a_ru, a_n), (h_ru, h_n) = (x.split(2 * h.shape[-1], dim=-1) for x in (inputs, recurrent))
    r, u = (a_ru + h_ru).sigmoid().chunk(2, dim=-1)
    n = torch.addcmul(a_n, r, h_n).tanh()
    return torch.addcmul(n, u, h - n)  # u * h + (1 - u) * n


class Cell(nn.Module):
    """A GRU's weights: W with the biases, and U. Each has the blocks r, u and n."""

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.W, self.U = nn.Linear(input_size, 3 * size), nn.Linear(size, 3 * size, bias=False)


class BidirectionalGRU(nn.Module):
    """An encoder that reads [B, S, input_size] in both directions, and takes a mask."""

    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.fw, self.bw = Cell(input_size, size), Cell(input_size, size)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """Annotations [B, S, 2 size]. The state passes unchanged over a masked place."""
        # The two directions advance together, as a batch of two matrix products.
        inputs = torch.stack([self.fw.W(x), self.bw.W(x.flip(1))]).unbind(2)
        present = torch.stack([mask, mask.flip(1)])[..., None].unbind(2)
        U = torch.stack([self.fw.U.weight.T, self.bw.U.weight.T])
        h, states = x.new_zeros(2, len(x), U.shape[1]), []
        for a, is_present in zip(inputs, present, strict=True):
            h = torch.where(is_present, gru(a, h @ U, h), h)
            states.append(h)
        fw, bw = torch.stack(states, dim=2)
        return torch.cat([fw, bw.flip(1)], dim=-1)


class ConditionalGRU(nn.Module):
    """Its tensors are [B, K, ...], where K counts a sentence's beams, or in `readout` its words."""

    def __init__(self, E: int, H: int) -> None:
        super().__init__()
        C = 2 * H
        self.W_0 = nn.Linear(C, H)
        self.first = Cell(E, H)
        self.W_a, self.U_a = nn.Linear(H, C, bias=False), nn.Linear(C, C)
        self.v = nn.Linear(C, 1, bias=False)
        self.Q, self.R = nn.Linear(C, 3 * H, bias=False), nn.Linear(H, 3 * H)
        self.O_s, self.O_e, self.O_c = nn.Linear(H, E), nn.Linear(E, E), nn.Linear(C, E)

    def attend(self, t: Tensor, source: EncoderOut) -> Tensor:
        """[B, K, S]: the softmax of v . tanh(W_a t + U_a h_i + b_a)."""
        scores = self.v((self.W_a(t)[:, :, None] + source.keys[0][:, None]).tanh_())[..., 0]
        return scores.masked_fill(~source.mask[:, None], -torch.inf).softmax(-1)

    def forward(
        self, word: Tensor, s: Tensor, source: EncoderOut, at_context: Callable[..., Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The next state s and its context c. `word` is `first.W` of the last word's embedding.

        The second GRU's inputs gain `source.extras["bias"]`, [B, 1, 3 H], if there is one.
        """
        t = gru(word, self.first.U(s), s)
        c = at_context(self.attend(t, source) @ source.states, t, s, source)
        inputs = self.Q(c) + source.extras["bias"] if "bias" in source.extras else self.Q(c)
        return gru(inputs, self.R(t), t), c

    def readout(self, s: Tensor, e: Tensor, c: Tensor) -> Tensor:
        return (self.O_s(s) + self.O_e(e) + self.O_c(c)).tanh()


class RecurrentModel(Model):
    """The text-only model of `nmt`: a bidirectional GRU, and a conditional GRU with attention."""

    def __init__(self, settings: Settings, data: DataSpec) -> None:
        super().__init__()
        own = self.settings = section(RecurrentSettings, settings)
        E, H, self.start_id = own.embedding_size, own.hidden_size, data.target.start_id
        self.dropout = nn.Dropout(own.dropout)
        self.source_embeddings = nn.Embedding(len(data.source), E)
        self.encoder = BidirectionalGRU(E, H)
        self.target_embeddings = nn.Embedding(len(data.target), E)
        self.decoder = ConditionalGRU(E, H)
        self.W_o = nn.Linear(E, len(data.target))
        self.init_weights()

    def forward(self, batch: Batch) -> Losses:
        return self.translation_losses(batch, self.encode(batch))

    def encode(self, batch: Batch) -> EncoderOut:
        """The states are the annotations h, and `extras["mean"]` is their mean, h_f."""
        mask = batch.source_mask
        h = self.encoder(self.dropout(self.source_embeddings(batch.source)), mask)
        extras, h = {"mean": masked_mean(h, mask)}, self.dropout(h)
        return EncoderOut(h, mask, [self.decoder.U_a(h)], extras)

    def first_state(self, encoded: EncoderOut) -> Tensor:
        """s_0, as [B, 1, H]."""
        return self.decoder.W_0(encoded.extras["mean"]).tanh()[:, None]

    def embed_target(self, tokens: Tensor, encoded: EncoderOut) -> Tensor:
        """From [B, K] to [B, K, E], where K counts a sentence's words or its beams."""
        return self.dropout(self.target_embeddings(tokens))

    def at_context(self, c: Tensor, t: Tensor, s: Tensor, encoded: EncoderOut) -> Tensor:
        """Changes the source context [B, K, 2 H]. t is the first GRU's state, and s the last."""
        return c

    def translation_losses(self, batch: Batch, encoded: EncoderOut) -> Losses:
        e = pad(self.embed_target(batch.target[:, :-1], encoded), (0, 0, 1, 0))
        s, states, contexts = self.first_state(encoded), [], []
        for word in self.decoder.first.W(e).split(1, dim=1):
            s, c = self.decoder(word, s, encoded, self.at_context)
            states.append(s)
            contexts.append(c)
        o = self.dropout(self.decoder.readout(torch.cat(states, 1), e, torch.cat(contexts, 1)))
        vocabulary, smoothing = self.W_o.out_features, self.settings.label_smoothing
        return sentence_losses(self.W_o, o, batch, vocabulary, smoothing)

    def start(self, batch: Batch, beams: int) -> tuple[EncoderOut, State]:
        encoded = self.encode(batch)
        return encoded, [self.first_state(encoded).expand(-1, beams, -1).flatten(0, 1)]

    def step(self, tokens: Tensor, encoded: EncoderOut, state: State) -> tuple[Tensor, State]:
        e = self.embed_target(tokens, encoded) * (tokens != self.start_id)[..., None]
        s = state[0].unflatten(0, tokens.shape)
        s, c = self.decoder(self.decoder.first.W(e), s, encoded, self.at_context)
        return self.W_o(self.decoder.readout(s, e, c)).float().log_softmax(-1), [s.flatten(0, 1)]

    @torch.no_grad()
    def init_weights(self, more_blocks: Iterable[Tensor] = ()) -> None:
        """Draws every parameter anew. `more_blocks` are also made orthogonal, if square."""
        scheme, blocks = self.settings.init, list(more_blocks)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                parameter.zero_()
            elif scheme == "scaled":
                parameter.normal_(0, 0.25 if "embeddings" in name else parameter.shape[-1] ** -0.5)
            else:
                parameter.normal_(0, 0.01)
            if name.endswith((".W.weight", ".U.weight", ".R.weight")):
                blocks += parameter.chunk(3)
        # These are the blocks that Toyama et al.'s code makes orthogonal. Q's is r stacked on u.
        blocks += self.decoder.U_a.weight, self.decoder.Q.weight[: 2 * self.settings.hidden_size]
        for block in blocks if scheme == "orthogonal" else ():
            if block.shape[0] == block.shape[1]:
                nn.init.orthogonal_(block)
