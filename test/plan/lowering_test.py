import pytest
from genomes import apply_mutations, create_hierarchy

import evolution as ev
from evolution import layers as L

chain, parallel = ev.FixedEdge.chain, ev.FixedEdge.parallel
IMAGE = 8, 8, 3


def compute_fingerprint(genome):
    return ev.lower(genome, IMAGE).fingerprint


def test_flops_count_two_for_each_multiply_add():
    plan = ev.lower(chain(L.Conv(4, 3), L.Flatten(), L.Dense(5)), IMAGE)
    assert plan.flops == 2 * (8 * 8 * 4 * 27 + 256 * 5)
    assert plan.param_count == (27 * 4 + 4 * 4) + (256 * 5 + 5)
    assert plan.depth == 2


def test_an_empty_output_raises_shape_error_with_the_path():
    with pytest.raises(ev.ShapeError, match=r"body/MaxPool_3: MaxPooling2D leaves nothing"):
        ev.lower(chain(*[L.MaxPool()] * 4), IMAGE)


def create_custom_primitive(lower_function):
    return type("Own", (ev.Primitive,), {"lower": lambda self, net, x: lower_function(net, x)})()


def test_custom_roles_do_not_collide_with_built_in_roles():
    gate = create_custom_primitive(lambda net, x: net.add("gate", "ReLU", x))
    steps = ev.lower(chain(L.Conv()).add_edge("input", "output", gate, gated=True), IMAGE).steps
    assert len({step.key for step in steps}) == len(steps)


@pytest.mark.parametrize(
    ("lower_function", "message"),
    [
        (lambda net, x: net.use("a", L.Conv(), net.use("a", L.Conv(), x)), "two layers called 'a"),
        (lambda net, x: None, "must return"),
    ],
)
def test_an_invalid_custom_primitive_raises(lower_function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ev.lower(create_custom_primitive(lower_function), IMAGE)


def test_a_convolution_on_a_vector_is_rejected():
    with pytest.raises(ev.ShapeError, match="needs a signal, an image or a volume"):
        ev.lower(L.Conv(), (10,))


@pytest.mark.parametrize(("merge", "width"), [("add", 16), ("concatenate", 19)])
def test_a_skip_connection_is_resized_and_projected(merge, width):
    plan = ev.lower(parallel(L.Conv(16, strides=2), L.Identity(), merge=merge), (7, 9, 3))
    assert plan.output_shape == (4, 5, width)


def test_the_fingerprint_ignores_ids_nesting_names_and_the_order_of_a_sum():
    a, b = L.Conv(3), L.Conv(3, 1)
    assert compute_fingerprint(chain(a, b)) == compute_fingerprint(
        chain(chain(a, L.Identity(), name="x"), b)
    )
    assert compute_fingerprint(parallel(a, b)) == compute_fingerprint(parallel(b, a))


def test_fingerprint_distinguishes_different_networks():
    a, b = L.Conv(3), L.Conv(3, 1)
    twice = chain(a, parallel(L.Identity(), L.Identity()))
    genomes = [a, b, chain(a, b), chain(b, a), parallel(a, a), twice, L.Conv(3, activation="tanh")]
    assert len(set(map(compute_fingerprint, genomes))) == len(genomes)


def test_a_plan_is_the_same_after_storage():
    plan = ev.lower(apply_mutations(create_hierarchy(), 0, 60, IMAGE), IMAGE)
    stored = ev.Trial.from_dict(ev.Trial(0, L.Identity(), plan).to_dict()).plan
    assert (stored.fingerprint, str(stored)) == (plan.fingerprint, str(plan))


def test_an_absent_edge_removes_its_dependent_edges():
    a, b = L.Conv(3), L.Conv(3, 1)
    dead_end, unreachable = chain(b, L.Absent()), chain(ev.OneOf([L.Absent(), a]), b)
    assert compute_fingerprint(parallel(dead_end, a, unreachable)) == compute_fingerprint(a)
    cut = ev.FixedEdge([(0, 1, b), (1, 2, L.Absent()), (2, 3, b), (0, 3, a)])
    assert compute_fingerprint(cut) == compute_fingerprint(a)
    with pytest.raises(ev.ShapeError, match="nothing connects"):
        ev.lower(parallel(dead_end, unreachable), IMAGE)


def test_str_outlines_the_active_edges():
    genome = chain(ev.OneOf([L.Dropout(0.5), L.Flatten()]), parallel(L.Identity(), name="cell"))
    assert str(genome).splitlines() == [
        "FixedEdge",
        "  input -> 1: Dropout(rate=0.5)",
        "  1 -> output: cell",
        "    input -> output: Identity()",
    ]
