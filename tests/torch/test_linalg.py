"""Linear algebra on tensors: convtune.torch's operators, and convtune's own functions."""

import pytest

import convtune as ct

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402
from torch.func import functionalize, hessian, jacfwd, jacrev, jvp  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import convtune.torch as ctt  # noqa: E402
from tests.torch.networks import assert_close  # noqa: E402

CASES = [
    ("matmul", [(2, 3, 4), (4, 5)]),
    ("matmul", [(3, 4), (2, 4, 5)]),
    ("matmul", [(2, 1, 3, 4), (3, 4, 2)]),
    ("matmul", [(4,), (2, 4, 3)]),
    ("matmul", [(2, 3, 4), (4,)]),
    ("matmul", [(4,), (4,)]),
    ("inv", [(2, 3, 3)]),
    ("solve", [(2, 1, 3, 3), (4, 3, 2)]),
    ("solve", [(3, 3), (2, 3, 2)]),
    ("solve", [(3, 3, 3), (3, 3)]),
    ("solve", [(2, 3, 3), (3,)]),
    ("qr", [(2, 4, 3)]),
    ("qr", [(3, 3)]),
    ("qr", [(2, 2, 4)]),
    ("det", [(2, 3, 3)]),
    ("det", [(3, 3)]),
    ("slogdet", [(2, 3, 3)]),
    ("slogdet", [(3, 3)]),
]
each_case = pytest.mark.parametrize(("name", "shapes"), CASES)


def leaves(shapes, **kind):
    torch.manual_seed(0)
    given = [torch.randn(shape, **kind) for shape in shapes]
    if given[0].dim() > 1:  # well conditioned
        given[0].diagonal(0, -2, -1).add_(4)
    return [tensor.requires_grad_() for tensor in given]


def results(function, given):
    found = function(*given)
    parts = list(found) if isinstance(found, tuple) else [found]
    return parts + list(torch.autograd.grad(sum(p.real.sin().sum() for p in parts), given))


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_values_and_gradients(place, name, shapes, dtype):
    given = leaves(shapes, dtype=dtype, device=place)
    ours, theirs = (results(getattr(library, name), given) for library in (ctt, torch.linalg))
    for pair in zip(ours, theirs, strict=True):
        assert_close(*pair)


@each_case
def test_first_and_second_derivatives(name, shapes):
    given = leaves(shapes, dtype=torch.float64)
    assert torch.autograd.gradcheck(getattr(ctt, name), given, fast_mode=True)
    assert torch.autograd.gradgradcheck(getattr(ctt, name), given, fast_mode=True)


@pytest.mark.parametrize(("name", "shapes"), [CASES[at] for at in (0, 6, 7, 11, 13, 14, 17)])
def test_opcheck_and_compile(name, shapes):
    given, function = leaves(shapes), getattr(ctt, name)
    torch.library.opcheck(getattr(torch.ops.convtune, name), given)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for pair in zip(results(compiled, given), results(function, given), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_cholesky_and_its_gradient(place, dtype, upper):
    def through(library):
        return lambda a: library.cholesky(a @ a.mH, upper=upper)

    given = leaves([(2, 3, 3)], dtype=dtype, device=place)
    for pair in zip(*(results(through(one), given) for one in (ctt, torch.linalg)), strict=True):
        assert_close(*pair)
    one_triangle = (given[0].triu() if upper else given[0].tril()).detach()
    assert_close(*(one.cholesky(one_triangle, upper=upper) for one in (ctt, torch.linalg)))


def test_choleskys_second_derivative_and_operator():
    (a,) = leaves([(2, 3, 3)], dtype=torch.complex128)
    assert torch.autograd.gradgradcheck(lambda a: ctt.cholesky(a @ a.mH), a, fast_mode=True)
    torch.library.opcheck(torch.ops.convtune.cholesky, [(a @ a.mH).detach().requires_grad_()])
    with pytest.raises(torch.linalg.LinAlgError, match="not positive definite"):
        ctt.cholesky(-a)


def test_pytorchs_options_and_autocast():
    a, b = leaves([(2, 3, 3), (2, 4, 3)])
    assert_close(ctt.solve(a, b, left=False), torch.linalg.solve(a, b, left=False))
    assert ctt.qr(b, "r").Q.numel() == 0 and ctt.qr(b, "complete").Q.shape == (2, 4, 4)
    assert_close(ctt.qr(b, "r").R, torch.linalg.qr(b).R)
    with torch.autocast("cpu", torch.bfloat16):
        product = ctt.matmul(a, a)
        assert (product.dtype, ctt.inv(product).dtype) == (torch.bfloat16, torch.float32)
    with pytest.raises(ct.ArgumentError, match="did you mean 'reduced'"):
        ctt.qr(a, "reduce")


def test_a_singular_matrix_raises_both_libraries_errors():
    a = torch.eye(3).repeat(2, 1, 1)
    a[1, :, 2] = 0
    with pytest.raises(torch.linalg.LinAlgError) as caught:
        ctt.inv(a)
    assert isinstance(caught.value, ct.linalg.LinAlgError) and caught.value.indices == [1]
    q, _ = ctt.qr(a.requires_grad_())
    with pytest.raises(ct.linalg.LinAlgError):
        q.sum().backward()


@pytest.mark.parametrize("size", [3, 40, 300])
@pytest.mark.parametrize("at", [(0, 0), (2, 0), (-1, -1)])
def test_cholesky_refuses_a_nan_as_pytorch_does(size, at):
    a = torch.eye(size).repeat(4, 1, 1)
    a[(1, *at)], a[2, 0, 1], a[3, 1, 1] = torch.nan, torch.nan, -1  # only the lower half is read
    with pytest.raises(torch.linalg.LinAlgError, match="not positive definite") as caught:
        ctt.cholesky(a)
    assert caught.value.indices == [1, 3]


def minors(a):
    def cofactor(i, j):
        rows, columns = ([k for k in range(a.shape[-1]) if k != left_out] for left_out in (i, j))
        return (-1) ** (i + j) * torch.linalg.det(a[..., rows, :][..., columns])

    places = range(a.shape[-1])
    return torch.stack([torch.stack([cofactor(i, j) for j in places], -1) for i in places], -2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_the_gradient_of_det_is_the_cofactors_at_any_rank(dtype, size):
    torch.manual_seed(0)
    a = torch.randn(40, size, size, dtype=dtype)
    a[1], a[2, 0], a[3] = 0, 0, 1
    a[4:30] = a[4:30, :, 1:] @ a[4:30, 1:]  # singular but for rounding
    for given in (a, a[2]):
        expected, leaf = minors(given).conj(), given.clone().requires_grad_()
        ctt.det(leaf).real.sum().backward()
        bound = 100 * torch.finfo(dtype).eps * expected.abs().max().item()
        torch.testing.assert_close(leaf.grad, expected, atol=bound, rtol=0)


def expanded(a):
    """The determinant as a polynomial, whose derivatives are right at any rank."""
    if not a.shape[-1]:
        return a.sum((-2, -1)) + 1
    places = range(a.shape[-1])
    rests = (a[..., 1:, [k for k in places if k != j]] for j in places)
    return sum((-1) ** j * a[..., 0, j] * expanded(rest) for j, rest in enumerate(rests))


def derivative(function, a, directions):
    a = a.clone().requires_grad_()
    total = function(a).sum() + (0 * a).exp().sum()  # so that no derivative is a constant
    for direction in directions:
        (result,) = torch.autograd.grad(total.real, a, create_graph=True)
        total = (result * direction).sum()
    return result.detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_the_second_derivative_of_det_at_any_rank(dtype, size):
    a, *directions = torch.randn(3, 40, size, size, dtype=dtype)
    a[1], a[2, 0], a[3], a[4] = 0, 0, 1, torch.eye(size)
    a[5:20] = a[5:20, :, 1:] @ a[5:20, 1:]  # singular but for rounding
    a[20:30] = a[20:30, :, 2:] @ a[20:30, 2:]
    found, expected = (derivative(one, a, directions) for one in (ctt.det, expanded))
    bound = 100 * torch.finfo(dtype).eps * expected.abs().max().item()
    torch.testing.assert_close(found, expected, atol=bound, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
@pytest.mark.parametrize("scale", [1e-30, 1e-10, 1e-4, 1e12])
def test_the_second_derivative_of_det_with_a_scaled_row_or_column(dtype, scale):
    a, *directions = torch.randn(3, 3, 4, 4, dtype=dtype)
    a[0, 2], a[1, :, 1] = scale * a[0, 2], scale * a[1, :, 1]
    a[2] = torch.tensor([1, 2, 3, scale], dtype=dtype).diag()
    with torch.autocast("cpu"):
        found = derivative(ctt.det, a, directions)
    for own, expected in zip(found, derivative(expanded, a, directions), strict=True):
        # It works in float64, where it lets up to ten bits cancel.
        share = 100 * torch.finfo(dtype).eps + 2**12 * torch.finfo(torch.float64).eps
        torch.testing.assert_close(own, expected, atol=share * expected.abs().max().item(), rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
@pytest.mark.parametrize("scale", [2.0**-60, 2.0**60])
@pytest.mark.parametrize("order", [1, 2])
def test_derivatives_of_a_singular_det_with_a_scaled_row_or_column(dtype, scale, order):
    whole = torch.randint(-9, 10, (2, 4, 4), generator=torch.Generator().manual_seed(0)).double()
    whole[:, 3] = whole[:, 0] - 2 * whole[:, 1] + whole[:, 2]
    whole[0, 2] *= scale
    whole[1, :, 1] *= scale
    directions = [torch.arange(32.0).view(2, 4, 4) % 5] * order
    found = derivative(ctt.det, whole.to(dtype), [each.to(dtype) for each in directions])
    expected = derivative(expanded, whole, [each.double() for each in directions])
    for own, exact in zip(found, expected, strict=True):
        assert (own - exact).abs().max() <= 1e3 * torch.finfo(dtype).eps * exact.abs().max()


def test_the_third_derivative_of_a_small_det_is_zero():
    a, *directions = torch.randn(4, 2, 2)
    assert not derivative(ctt.det, a * 1e-21, directions).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
@pytest.mark.parametrize("order", [3, 4])
def test_further_derivatives_of_det_are_right_or_nan(dtype, order):
    a, *directions = torch.randn(1 + order, 3, 4, 4, dtype=dtype)
    a[1], a[2] = torch.eye(4), a[2, :, 1:] @ a[2, 1:]
    found, expected = (derivative(one, a, directions) for one in (ctt.det, expanded))
    assert_close(found[:2], expected[:2])
    assert found[2].isnan().all()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize(
    "names",
    ["jacfwd", "jacfwd jacfwd", "jacrev jacfwd", "jacfwd jacrev", "vmap hessian", "jacfwd hessian"],
)
@pytest.mark.parametrize("is_singular", [False, True])
def test_det_in_forward_mode(names, is_singular):
    a = torch.randn(3, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    a[:, 3] = a[:, 0] if is_singular else a[:, 3]
    functions, a = (ctt.det, expanded), a if "vmap" in names else a[0]
    for name in reversed(names.split()):
        functions = [getattr(torch.func, name)(function) for function in functions]
    found, expected = (function(a) for function in functions)
    if is_singular and names == "jacfwd hessian":
        assert found.isnan().all()
    else:
        assert_close(found, expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_det_of_dual_tensors(dtype):
    given = leaves([(2, 3, 3)], dtype=dtype)
    assert torch.autograd.gradcheck(ctt.det, given, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ctt.det, given, check_fwd_over_rev=True)


def seeded(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def in_one_graph(function, **options):
    torch.compiler.reset()  # all results of a transform share one code object, and so its graphs
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def counted(function):
    def call(a):
        with FlopCounterMode(display=False):
            return function(a)

    return call


def along(direction, function):
    return lambda a: jvp(function, (a,), (direction,))[1]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("wrap", [in_one_graph, counted])
@pytest.mark.parametrize("transform", [jacfwd, hessian, lambda f: jacfwd(jacfwd(f))])
def test_det_in_forward_mode_under_the_compiler_or_a_mode(wrap, transform):
    regular = seeded(3, 3)
    function = wrap(transform(ctt.det))
    for a in (regular, regular[[0, 1, 1]]):
        assert_close(function(a), transform(expanded)(a))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_compiled_det_keeps_its_callers_tangent():
    (a, direction), function = seeded(2, 3, 3), torch.compile(ctt.det, backend="aot_eager")
    assert_close(function(a), expanded(a))
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(function(forward_ad.make_dual(a, direction))).tangent
    assert_close(found, along(direction, expanded)(a))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore:.*get_attr.*")
def test_det_can_be_linearized():
    regular, direction = seeded(2, 3, 3)
    for a in (regular, regular[[0, 1, 1]]):
        assert_close(torch.func.linearize(ctt.det, a)[1](direction), along(direction, expanded)(a))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_functionalized_derivatives_of_det_are_right_or_nan(dtype):
    a, e, f = seeded(3, 3, 4, 4, dtype=dtype)
    a[1, 2], a[2, 2] = 1e-12 * a[1, 2], 0  # nearly singular, and singular
    first, exact = along(e, ctt.det), along(e, expanded)
    found = functionalize(first)(a)
    assert_close(found[:2], exact(a)[:2])
    assert found[2].isnan()
    found = functionalize(along(f, first))(a)
    assert_close(found[0], along(f, exact)(a)[0])
    assert found[1:].isnan().all()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_det_in_forward_mode_under_inference_mode():
    with torch.inference_mode():
        a, direction = seeded(2, 3, 3)
        assert_close(along(direction, ctt.det)(a), along(direction, expanded)(a))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_autograds_hessian_of_det_in_forward_mode():
    a, options = seeded(3, 3)[[0, 1, 1]], {"outer_jacobian_strategy": "forward-mode"}
    found = torch.autograd.functional.hessian(ctt.det, a, vectorize=True, **options)
    assert_close(found, hessian(expanded)(a))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_det_takes_no_batch_of_vectors_for_a_matrix():
    with pytest.raises(RuntimeError, match="at least 2 dimensions"):
        jacfwd(torch.vmap(ctt.det))(torch.eye(3))


# Each beside the same function from operators whose forward rules PyTorch has right.
NESTED = {
    "logabsdet": (lambda a: ctt.slogdet(a).logabsdet, lambda a: expanded(a).abs().log()),
    "sign": (lambda a: ctt.slogdet(a).sign * a.sum(), lambda a: expanded(a).sgn() * a.sum()),
    "solve": (lambda a: ctt.solve(a, a[0].exp()), lambda a: a.inverse() @ a[0].exp()),
    "vector": (lambda a: ctt.solve(a, a[0, 0].exp()), lambda a: a.inverse() @ a[0, 0].exp()),
    "right": (lambda a: ctt.solve(a[0], a.exp(), left=False), lambda a: a.exp() @ a[0].inverse()),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("name", NESTED)
def test_derivatives_of_the_tangents_of_slogdet_and_solve(name, dtype):
    def derivatives(function):
        first = along(e, function)
        reverse = torch.func.grad(lambda a: first(a).real.sum())
        return function(a), first(a), along(f, first)(a), reverse(a)

    a, e, f = seeded(3, 2, 3, 3, dtype=dtype)
    for pair in zip(*map(derivatives, NESTED[name]), strict=True):
        assert_close(*pair)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("wrap", [in_one_graph, functionalize])
@pytest.mark.parametrize("name", ["logabsdet", "solve"])
def test_slogdet_and_solve_in_nested_forward_mode_under_other_tools(name, wrap):
    a, (function, reference) = seeded(1, 3, 3), NESTED[name]
    assert_close(wrap(jacfwd(jacfwd(function)))(a), jacrev(jacrev(reference))(a))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("name", ["logabsdet", "solve"])
def test_slogdet_and_solve_compile_in_forward_mode_with_free_sizes(name):
    a, (function, reference) = seeded(2, 3, 3), NESTED[name]
    found = in_one_graph(jacfwd(function), dynamic=True)(a)
    assert_close(found, jacrev(reference)(a))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("name", ["det", "logabsdet", "solve"])
def test_nested_forward_mode_on_a_device_without_kernels(name, monkeypatch):
    monkeypatch.setattr("convtune.torch.operators._is_dense", lambda _: False)
    a, (function, reference) = seeded(1, 3, 3), NESTED.get(name, (ctt.det, expanded))
    assert_close(jacfwd(jacfwd(function))(a), jacrev(jacrev(reference))(a))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_singular_matrix_in_forward_mode():
    with forward_ad.dual_level():
        a = forward_ad.make_dual(torch.ones(2, 2), torch.eye(2))
        assert [part.item() for part in ctt.slogdet(a)] == [0, -torch.inf]
        with pytest.raises(torch.linalg.LinAlgError):
            ctt.solve(a, torch.ones(2))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_a_backward_pass_drops_no_tangent():
    a = seeded(3, 3).requires_grad_()
    y = ctt.inv(a)
    with forward_ad.dual_level(), pytest.raises(ct.ArgumentError, match="same dual_level"):
        torch.autograd.grad(y, a, forward_ad.make_dual(*seeded(2, 3, 3)))


def test_a_singular_matrixs_det_under_autograds_functions():
    a, direction = torch.arange(1.0, 10).view(3, 3).double() / 10, torch.randn(3, 3).double()
    functions = torch.autograd.functional
    assert_close(functions.hessian(ctt.det, a, vectorize=True), functions.hessian(expanded, a))
    assert_close(*(functions.hvp(one, a, direction)[1] for one in (ctt.det, expanded)))
    given = leaves([(2, 3, 3)] * 2)
    torch.library.opcheck(torch.ops.convtune.cofactors_change, given)


@pytest.mark.parametrize("function", [ctt.det, lambda a: ctt.slogdet(a).logabsdet])
def test_one_bad_matrix_spoils_no_others_gradient(function):
    a = torch.stack([torch.eye(2), torch.ones(2, 2), torch.full((2, 2), torch.nan)])
    function(a.requires_grad_()).sum().backward()
    assert torch.equal(a.grad[0], torch.eye(2)) and a.grad[2].isnan().all()


def test_second_derivatives_of_a_complex_determinant():
    assert torch.autograd.gradgradcheck(ctt.det, leaves([(2, 3, 3)], dtype=torch.complex128))


@pytest.mark.cudnn
def test_matmul_follows_pytorchs_tf32_flag(torch_gpu, monkeypatch, request):
    algebra, seen = type(torch_gpu.backend.algebra), []
    monkeypatch.setattr(algebra, "matmul", lambda *given: seen.append(given[-1]))
    ctt.matmul(torch.ones(2, 2), torch.ones(2, 2))
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    ctt.matmul(torch.ones(2, 2), torch.ones(2, 2))
    with ct.settings(allow_tf32=False):
        ctt.matmul(torch.ones(2, 2), torch.ones(2, 2))
    assert seen == [False, True, False]


def test_convtunes_own_functions_take_tensors(place):
    a, b = (tensor.detach() for tensor in leaves([(2, 3, 3), (2, 3, 2)], device=place))
    expected = torch.linalg.solve(a, b)
    assert_close(ct.linalg.lu_solve(ct.linalg.lu_factor(a), b), expected)
    assert_close(ct.linalg.lu_solve(ct.linalg.lu_factor(a.clone(), overwrite_a=True), b), expected)
    assert_close(ct.matmul(*ct.linalg.qr(a)), a)
    assert_close(ct.linalg.cho_solve(ct.linalg.cholesky(a.mT @ a), a.mT @ b), expected)
    assert_close(ct.linalg.slogdet(a[0]).logabsdet, torch.logdet(a[0]))
    assert_close(ct.matmul(a[0, 0], a[0, 1]), a[0, 0] @ a[0, 1])
    y, pullback = ct.vjp(ct.matmul, a, b)
    assert_close(pullback(y)["b"], a.mT @ a @ b)
    y, pullback = ct.vjp(ct.conv_forward, a, a, activation="relu")
    assert_close(pullback(y)["x"], torch.nn.functional.conv_transpose1d(y, a))


def test_tensors_are_found_inside_a_pair_of_factors():
    factors, b = ct.linalg.lu_factor(2 * torch.eye(2)), torch.ones(2).numpy()
    for _ in range(2):  # the second call knows the types of its arguments
        assert_close(ct.linalg.lu_solve(factors, b), torch.full((2,), 0.5))
