"""Top-k routing, for the releases that have no PyTorch form of it."""


def topk_softmax(weights, ids, _token_expert_indices, logits, renormalize, bias=None, *_):
    if bias is not None:
        raise NotImplementedError("The CPU host has no softmax routing with a bias.")
    top = logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(top.values / top.values.sum(-1, keepdim=True) if renormalize else top.values)
    ids.copy_(top.indices)


OPERATORS = (topk_softmax,)
