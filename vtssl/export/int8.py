"""Rewrites an ONNX graph with weights of 8 bits, and with its linear layers computing in integers.

Each token gets a scale of its own, so a row's result does not depend on its batch, and no input is clipped. ONNX
Runtime's own quantisers have one scale for a whole tensor, which a transformer's few huge activations use up.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import InferenceSession

Feed = dict[str, np.ndarray]

# The shares of a channel's range that may move from the activations into the weights (SmoothQuant, Xiao et al., 2023).
_SMOOTHING = (0.0, 0.3, 0.5, 0.7)
# The shares of the layers that may go on computing in float, and the cosine with the float graph that is enough.
_IN_FLOAT, _CLOSE_ENOUGH = (0, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1), 0.99
# A processor without VNNI adds two products in 16 bits, which would overflow with larger weights.
_LARGEST_FACTOR = 64
_FEWEST_WEIGHTS, _TOKENS_OF_A_BATCH = 1024, 32


class Layer(NamedTuple):
    """The matrix products that share one input, such as those for queries, keys and values."""

    smoothing: np.ndarray
    """What each channel of the input is multiplied by, and each row of the weights divided by."""
    error: float


def quantise(path: Path, feeds: Sequence[Feed]) -> tuple[int, int]:
    """Calibrates on half of the batches, and finds with the others how many of the worst layers must stay in float.

    Returns the numbers of layers that compute in integers and in float.
    """
    original = onnx.load(path)
    weights = {own.name: numpy_helper.to_array(own) for own in original.graph.initializer}
    products = defaultdict[str, list[np.ndarray]](list)
    for node in _tower(original):
        if node.op_type == "MatMul" and _is_large(matrix := weights.get(node.input[1]), 2):
            products[node.input[0]].append(np.asarray(matrix))
    samples = _inputs(path, list(products), feeds[::2])
    layers = {name: _calibrated(samples[name], np.hstack(own)) for name, own in products.items()}
    checks = feeds[1::2] or feeds
    expected, worst_first = _embeddings(path, checks), sorted(layers, key=lambda name: -layers[name].error)
    path.with_name(f"{path.name}.data").unlink(missing_ok=True)  # Where weights of over 2 GB were.
    for count in dict.fromkeys(round(share * len(layers)) for share in _IN_FLOAT):
        onnx.save(_rewritten(original, weights, {name: layers[name] for name in worst_first[count:]}), path)
        if _agreement(_embeddings(path, checks), expected) >= _CLOSE_ENOUGH:
            break
    return len(layers) - count, count


def _tower(model: Any) -> Iterator[Any]:
    """The nodes before the head, which stays as it is, so that it equals its copy in heads/."""
    after = {"features"}
    for node in model.graph.node:
        if after.isdisjoint(node.input):
            yield node
        else:
            after.update(node.output)


def _is_large(weights: np.ndarray | None, axes: int | None = None) -> bool:
    if weights is None or weights.dtype != np.float32:
        return False
    return weights.size >= _FEWEST_WEIGHTS and weights.ndim >= 2 and axes in (None, weights.ndim)


def _inputs(path: Path, names: list[str], feeds: Sequence[Feed]) -> dict[str, np.ndarray]:
    """A sample of the tokens that reach each of these values."""
    model, rng = onnx.load(path, load_external_data=False), np.random.default_rng(0)
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in names if name != "features")
    onnx.save(model, tapped := path.with_name("tapped.onnx"))
    session, found = InferenceSession(tapped), defaultdict[str, list[np.ndarray]](list)
    for feed in feeds if names else ():
        for name, values in zip(names, session.run(names, feed), strict=True):
            tokens = values.reshape(-1, values.shape[-1])
            found[name].append(tokens[rng.permutation(len(tokens))[:_TOKENS_OF_A_BATCH]])
    del session
    tapped.unlink()
    return {name: np.concatenate(parts) for name, parts in found.items()}


def _calibrated(x: np.ndarray, matrix: np.ndarray) -> Layer:
    exact, of_weights = x @ matrix, np.abs(matrix).max(axis=1)
    of_inputs = (np.abs(x) / np.abs(x).max(axis=1, keepdims=True).clip(1e-12)).max(axis=0)
    # A channel that calibration has hardly seen may be large for another input.
    of_inputs, of_weights = of_inputs.clip(max(1e-6, np.median(of_inputs) / 2)), of_weights.clip(1e-6)

    def tried(share: float) -> Layer:
        smoothing = of_weights ** (1 - share) / of_inputs**share if share else np.ones_like(of_inputs)
        tokens, token_scales = _rounded(x * smoothing, 1)
        columns, scales = _rounded(matrix / smoothing[:, None], 0, _LARGEST_FACTOR)
        found = (tokens * token_scales) @ (columns * scales)
        errors = np.square(found - exact).sum(axis=1) / np.square(exact).sum(axis=1).clip(1e-12)
        return Layer(smoothing.astype(np.float32), float(errors.mean()))

    return min(map(tried, _SMOOTHING), key=lambda layer: layer.error)


def _rounded(values: np.ndarray, axes: int | tuple[int, ...], largest: int = 127) -> tuple[np.ndarray, np.ndarray]:
    scales = np.abs(values).max(axis=axes, keepdims=True).clip(1e-12) / np.float32(largest)
    return np.rint(values / scales).astype(np.int8), scales.astype(np.float32)


def _embeddings(path: Path, feeds: Sequence[Feed]) -> np.ndarray:
    session = InferenceSession(path)
    return np.concatenate([session.run(["projected"], feed)[0] for feed in feeds])


def _agreement(found: np.ndarray, expected: np.ndarray) -> float:
    """The mean cosine, without the part that all embeddings share."""
    a, b = found - expected.mean(axis=0), expected - expected.mean(axis=0)
    return float(np.mean((a * b).sum(axis=1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)).clip(1e-12)))


class _Graph:
    """Nodes and weights, in the order in which they are added."""

    def __init__(self) -> None:
        self.nodes, self.weights = list[Any](), list[Any]()

    def constant(self, values: Any) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(values), f"int8_weight_{len(self.weights)}"))
        return self.weights[-1].name

    def node(self, kind: str, *inputs: str, out: str | None = None, **attributes: Any) -> str:
        name = f"int8_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [out or name], name, **attributes))
        return out or name

    def scaled(self, integers: str, scales: str, out: str | None = None) -> str:
        return self.node("Mul", self.node("Cast", integers, to=TensorProto.FLOAT), scales, out=out)

    def tokens(self, x: str, smoothing: np.ndarray) -> tuple[str, str]:
        """Bytes around 128, and the largest magnitude in each token."""
        x = self.node("Mul", x, self.constant(smoothing)) if (smoothing != 1).any() else x
        largest = self.node("ReduceMax", self.node("Abs", x), self.constant([-1]))
        largest = self.node("Max", largest, self.constant(np.float32(1e-12)))
        step, middle = self.constant(np.float32(1 / 127)), self.constant(np.uint8(128))
        return self.node("QuantizeLinear", self.node("Div", x, largest), step, middle), largest


def _rewritten(original: Any, weights: dict[str, np.ndarray], layers: dict[str, Layer]) -> Any:
    graph, tokens, of_tower = _Graph(), dict[str, tuple[str, str]](), {node.output[0] for node in _tower(original)}
    for node in original.graph.node:
        kind, out, (x, other) = node.op_type, node.output[0], [*node.input, "", ""][:2]
        if kind == "MatMul" and out in of_tower and x in layers and _is_large(weights.get(other), 2):
            integers, largest = tokens.get(x) or tokens.setdefault(x, graph.tokens(x, layers[x].smoothing))
            columns, scales = _rounded(weights[other] / layers[x].smoothing[:, None], 0, _LARGEST_FACTOR)
            sums = graph.node("MatMulInteger", integers, graph.constant(columns), graph.constant(np.uint8(128)))
            graph.node("Mul", graph.scaled(sums, graph.constant(scales[0] / 127)), largest, out=out)
        elif kind == "Gather" and _is_large(weights.get(x), 2) and not any(own.i for own in node.attribute):
            rows, factors = (graph.node("Gather", graph.constant(own), other) for own in _rounded(weights[x], 1))
            graph.scaled(rows, factors, out)
        else:
            copy = onnx.NodeProto.FromString(node.SerializeToString())
            if kind in ("MatMul", "Gemm", "Conv") and out in of_tower and _is_large(weights.get(other)):
                # It is stored in 8 bits all the same, and ONNX Runtime turns it back into floats as it loads.
                axes = -2 if kind == "MatMul" else tuple(range(1, weights[other].ndim))
                copy.input[1] = graph.scaled(*map(graph.constant, _rounded(weights[other], axes)))
            graph.nodes.append(copy)
    used, old = {name for node in graph.nodes for name in node.input}, original.graph
    kept = [own for own in old.initializer if own.name in used or not _is_large(weights[own.name])]
    new = helper.make_graph(graph.nodes, old.name, old.input, old.output, [*kept, *graph.weights])
    options = {"opset_imports": original.opset_import, "ir_version": original.ir_version}
    return helper.make_model(new, functions=original.functions, **options)
