"""Operations for MLPs and for mixtures of experts."""

import numpy as np

from djl_python.engine.kernels.activations import SIGMOID, Activation
from djl_python.engine.kernels.memory import Floats, allocate, allocate_rows, round_up
from djl_python.engine.kernels.operations import experts, products
from djl_python.engine.kernels.operations.rowwise import MULTIPLY, MULTIPLY_BY_FIRST, Runs
from djl_python.engine.kernels.tiles import GROUP
from djl_python.engine.models.description import Experts, Mlp, Router
from djl_python.engine.program.builder import Builder


def lower_mlp(build: Builder, mlp: Mlp, source: Floats, target: Floats, adds: bool) -> None:
    size = mlp.down.inputs
    inner, additions = build.rows("inner", size), build.rows("additions", mlp.up.outputs)
    build.add_adapters(mlp.up, source, additions, clears=True)
    record = products.ProjectActivated(source, build.product(mlp.up), _activation(mlp), additions, build.spare, inner)
    build.emit(products.project_activated, record)
    if mlp.output_gate:  # the down projection is linear, so it may come after
        logit = build.project(mlp.output_gate, source, build.rows("output gate", 1))
        build.combine(MULTIPLY_BY_FIRST, Runs(logit), Runs(inner), size, activation=SIGMOID)
    if mlp.per_layer_input is not None:
        build.combine(MULTIPLY, Runs(build.per_layer_inputs, mlp.per_layer_input * size), Runs(inner), size)
    build.project(mlp.down, inner, target, adds)


def lower_experts(build: Builder, part: Experts, source: Floats, target: Floats, adds: bool) -> None:
    choices, inputs = _route(build, part.router, source), build.normalized(part.norm, source, "experts' inputs")
    if not part.latent:
        _run_experts(build, part.mlp, choices, inputs, target, adds)
        return
    into, out = part.latent
    latent = build.project(into, inputs, build.rows("experts' latent", into.outputs))
    _run_experts(build, part.mlp, choices, latent, latent, False)
    build.project(out, latent, target, adds)


def _activation(mlp: Mlp) -> Activation:
    return mlp.activation._replace(gated_width=mlp.down.inputs * mlp.up.is_gated)


def _route(build: Builder, router: Router, source: Floats) -> experts.Choices:
    count, shape, ones = (
        router.linear.outputs,
        (build.limits.step_tokens, router.choices),
        np.ones(router.linear.outputs, np.float32),
    )
    inputs = build.normalized(router.norm, source, "router's inputs")
    record = experts.Route(
        logits=build.project(router.linear, inputs, build.rows("router", count), is_adaptable=False),
        is_sigmoid=int(router.is_sigmoid),
        biases=build.floats(router.biases, count) if router.biases else 0 * ones,
        groups=router.groups,
        kept_groups=router.kept_groups,
        normalizes=int(router.normalizes),
        epsilon=router.epsilon,
        factors=(build.floats(router.expert_factors, count) if router.expert_factors else ones) * router.factor,
        merits=build.shared(("merits", count), lambda: allocate_rows(build.limits.threads, 2 * count)),
        choices=build.shared(shape, lambda: experts.Choices(allocate(*shape, dtype=np.int64), allocate(*shape))),
    )
    build.emit(experts.route, record)
    return record.choices


def _run_experts(
    build: Builder, mlp: Mlp, choices: experts.Choices, inputs: Floats, outputs: Floats, adds: bool
) -> None:
    pairs, count, width, size = choices.experts.size, mlp.up.count, mlp.up.inputs, mlp.down.inputs

    def allocate_buffers() -> dict[str, object]:
        return {
            "places": np.zeros_like(choices.experts),
            "ends": np.zeros(count, np.int64),
            "blocks": np.zeros((experts.most_blocks(pairs, count), 3), np.int64),
            "sorted_rows": allocate_rows(pairs, round_up(width, GROUP)),
            "inner": allocate_rows(pairs, round_up(size, GROUP)),
        }

    record = experts.RunExperts(
        inputs=inputs,
        choices=choices,
        up=build.product(mlp.up, pairs),
        activation=_activation(mlp),
        down=build.product(mlp.down, pairs),
        spare=build.spare,
        width=width,
        outputs=outputs,
        adds=int(adds),
        **build.shared(("experts", pairs, count, width, size), allocate_buffers),
    )
    build.emit(experts.run_experts, record)
