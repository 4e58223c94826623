"""Each drafter in NumPy, over a whole text at once, from tensors under their published names.

It shares no code with the engine, and has no cache, pages or batch.
"""

import numpy as np

HEAD_DIM, EPSILON, THETA = 64, 1e-5, 10000.0


class Weights:
    def __init__(self, tensors, prefix=""):
        self.tensors, self.prefix = tensors, prefix

    def under(self, prefix):
        return Weights(self.tensors, self.prefix + prefix)

    def has(self, name):
        return f"{self.prefix}{name}.weight" in self.tensors

    def get(self, name):
        return self.tensors[f"{self.prefix}{name}.weight"]

    def linear(self, name, x):
        return x @ self.get(name).T + self.tensors.get(f"{self.prefix}{name}.bias", 0)

    def norm(self, name, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * self.get(name)


def rotate(x, first_position):
    frequencies = THETA ** -(np.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    turns = np.exp(1j * np.outer(first_position + np.arange(len(x)), frequencies))
    pairs = (x[..., : HEAD_DIM // 2] + 1j * x[..., HEAD_DIM // 2 :]) * turns[:, None]
    return np.concatenate([pairs.real, pairs.imag], -1)


def attention(w, asking, seen, causal, window=None):
    """The rows of `asking` are the last of `seen`."""
    q, k, v = (
        w.linear(f"{name}_proj", x).reshape(len(x), -1, HEAD_DIM)
        for name, x in (("q", asking), ("k", seen), ("v", seen))
    )
    if w.has("q_norm"):
        q, k = w.norm("q_norm", q), w.norm("k_norm", k)
    q, k = rotate(q, len(seen) - len(asking)), rotate(k, 0)
    k, v = (x.repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) / HEAD_DIM**0.5
    if causal:
        ages = np.arange(len(seen))[-len(asking) :, None] - np.arange(len(seen))
        scores = np.where((ages >= 0) & (ages < (window or len(seen))), scores, -np.inf)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = shares / shares.sum(-1, keepdims=True) @ v.transpose(1, 0, 2)
    return w.linear("o_proj", mixed.transpose(1, 0, 2).reshape(len(asking), -1))


def add_mlp(w, x):
    normed = w.norm("post_attention_layernorm", x)
    gate, up = w.linear("mlp.gate_proj", normed), w.linear("mlp.up_proj", normed)
    return x + w.linear("mlp.down_proj", gate / (1 + np.exp(-gate)) * up)


def layer(w, x):
    normed = w.norm("input_layernorm", x)
    return add_mlp(w, x + attention(w.under("self_attn."), normed, normed, causal=True))


def streams(model, token_ids):
    """The input of each layer, and the output of the last."""
    found = [model.get("model.embed_tokens")[token_ids]]
    while (w := model.under(f"model.layers.{len(found) - 1}.")).has("input_layernorm"):
        found.append(layer(w, found[-1]))
    return found


def embed(target, head, token_ids):
    return (
        head.get("embed_tokens") if head.has("embed_tokens") else target.get("model.embed_tokens")
    )[token_ids]


def logits(target, head, normed):
    if not head.has("lm_head"):
        return target.linear("lm_head", normed)
    own = head.linear("lm_head", normed)
    full = np.full((len(normed), len(target.get("lm_head"))), -np.inf)
    full[:, np.arange(own.shape[1]) + head.tensors.get("d2t", 0)] = own
    return full


# Each of these gives the logits behind each of `drafts`, which follow `text`.


def draft_model(target, model, text, drafts):
    hidden = streams(model, text + drafts[:-1])[-1][-len(drafts) :]
    return model.linear("lm_head", model.norm("model.norm", hidden))


def eagle3(
    target,
    head,
    text,
    drafts,
    *,
    aux_layers,
    prefix="midlayer.",
    norm_before_residual=False,
    norm_output=False,
    norm_logits=True,
    window=None,
):
    inputs = streams(target, text[:-1])
    parts = [inputs[tap] for tap in aux_layers]
    if head.has("input_norm"):
        parts = np.hsplit(head.norm("input_norm", np.hstack(parts)), len(aux_layers))
    if head.has("fc_norm.0"):
        parts = [head.norm(f"fc_norm.{index}", part) for index, part in enumerate(parts)]
    states, w, results = head.linear("fc", np.hstack(parts)), head.under(prefix), []
    for depth in range(len(drafts)):
        embedded = w.norm("input_layernorm", embed(target, head, text[1:] + drafts[:depth]))
        normed = w.norm("hidden_norm", states)
        both, residual = np.hstack([embedded, normed]), normed if norm_before_residual else states
        output = add_mlp(w, residual + attention(w.under("self_attn."), both, both, True, window))[
            -1
        ]
        results.append(head.norm("norm", output) if norm_logits else output)
        states = np.vstack([states, head.norm("norm", output) if norm_output else output])
    return logits(target, head, np.array(results))


def mtp(target, _, text, drafts):
    states, w = streams(target, text[:-1])[-1], target.under("model.mtp_layers.0.")
    for depth in range(len(drafts)):
        embedded = target.get("model.embed_tokens")[text[1:] + drafts[:depth]]
        embedded[0] = 0
        both = np.hstack([w.norm("hidden_layernorm", states), w.norm("token_layernorm", embedded)])
        states = np.vstack(
            [states, w.norm("final_layernorm", layer(w, w.linear("input_proj", both))[-1])]
        )
    return target.linear("lm_head", states[-len(drafts) :])


def dflash(target, head, text, drafts, *, layer_outputs, mask, window=None):
    inputs = streams(target, text[:-1])
    context = head.norm(
        "hidden_norm", head.linear("fc", np.hstack([inputs[n + 1] for n in layer_outputs]))
    )
    x, index = embed(target, head, [text[-1]] + [mask] * len(drafts)), 0
    while (w := head.under(f"layers.{index}.")).has("input_layernorm"):
        normed = w.norm("input_layernorm", x)
        seen = np.vstack([context, normed])
        x = add_mlp(w, x + attention(w.under("self_attn."), normed, seen, bool(window), window))
        index += 1
    return logits(target, head, head.norm("norm", x[1:]))
