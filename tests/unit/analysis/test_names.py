"""A tensor's module and layer are read from its name."""

import pytest

from tracer.model.names import layer_of, module_of


@pytest.mark.parametrize(
    ("name", "module", "layer"),
    [
        ("encoder.layer.3.mlp.0.weight.grad", "encoder.layer.3.mlp.0", "encoder.layer.3"),
        ("0.weight:exp_avg", "0", "0"),
        ("pooler.dense.bias", "pooler.dense", "pooler.dense"),
        ("encoder.*", "encoder", "encoder"),
        ("scale", "[root]", "[root]"),
        ("[4 tensors].grad", None, None),
        ("[parameter]:step", None, None),
    ],
)
def test_a_name_tells_its_module_and_layer(name, module, layer):
    assert (module_of(name), layer_of(module_of(name))) == (module, layer)
