"""Which steps a network becomes. The first two steps are always preprocessing and normalisation."""

from jsk_dl_perception.doctor.self_test import convolution_model
from jsk_dl_perception.engines.cuda.compiler.hardware import Hardware
from jsk_dl_perception.engines.cuda.compiler.lowering import compile_model
from jsk_dl_perception.engines.cuda.compiler.plan import Activation, Convolution
from support.layers import dense, with_neck
from support.networks import Network


def are_convolutions(steps):
    return [isinstance(step, Convolution) for step in steps]


def test_bias_and_activation_are_fused_into_the_convolution():
    net = Network()
    plan = compile_model(net.values_as_boxes(dense(net, net.image, 3)), "fp16")
    assert [(step.spec.activation, step.spec.has_bias) for step in plan.convolutions[:4]] == [
        (Activation.SILU, True),
        (Activation.LEAKY_RELU, True),
        (Activation.RELU, True),
        (Activation.LINEAR, True),
    ]
    # Nothing comes between them.
    assert are_convolutions(plan.steps[2:7]) == [True] * 5


def test_after_cudnn_bias_activation_residual_and_concatenation_are_one_kernel():
    net = Network()
    x = net.op("Relu", net.conv(net.image, 3, 8))
    y = net.op("Add", net.op("LeakyRelu", net.conv(x, 8, 8)), x)
    model = net.values_as_boxes(net.conv(net.op("Concat", x, y, axis=1), 16, 8))
    plan = compile_model(model, "fp16", Hardware(use_cudnn=True))
    assert are_convolutions(plan.steps[2:6]) == [True, True, False, True]


def test_a_depthwise_convolution_with_its_activation_is_one_kernel():
    net = Network()
    x = net.conv(net.op("Relu", net.conv(net.image, 3, 8)), 8, 8, (3, 3), group=8)
    plan = compile_model(net.values_as_boxes(net.conv(net.op("Clip", x, 0.0, 6.0), 8, 8)), "fp16")
    assert are_convolutions(plan.steps[2:5]) == [True, False, True]


def test_a_neck_is_nothing_but_convolutions():
    steps = compile_model(with_neck(), "fp16").steps[2:6]
    assert [(len(step.inputs), bool(step.residual), step.spec.activation) for step in steps] == [
        (1, False, Activation.RELU6),
        (1, True, Activation.SILU),
        (1, False, Activation.LEAKY_RELU),
        (3, False, Activation.LINEAR),
    ]


def test_the_self_test_at_startup_tries_both_cudnn_and_a_tile():
    plan = compile_model(convolution_model(), "fp16", Hardware(use_cudnn=True, use_tiles=True))
    assert [step.for_cudnn for step in plan.convolutions] == [False, True]
