"""TE's matrix product, which here dequantises the copies that Hopper's would read."""

from tests.oracles.te_stand_in.quantizing import quantize, torch_dtype, values_of


def generic_gemm(
    a,
    transpose_a,
    b,
    transpose_b,
    out,
    quantizer,
    output_dtype,
    bias,
    bias_type,
    gelu,
    gelu_in,
    grad,
    workspace,
    workspace_size,
    accumulate,
    use_split_accumulator,
    *,
    comm_overlap,
    alpha,
    **_,
):
    if gelu or bias is not None or comm_overlap is not None:
        raise NotImplementedError("the stand-in for TE's binding has no GELU, bias or overlap")
    product = alpha * _product(a, transpose_a, b, transpose_b)
    if out is not None:
        _store(product, out, accumulate)
    else:
        out = product.to(b.dtype if output_dtype is None else torch_dtype(output_dtype))
        if quantizer is not None:
            out = quantize(out, quantizer)
    return [out, None, None, None]


def grouped_gemm(
    a,
    transpose_a,
    b,
    transpose_b,
    outs,
    output_dtype,
    rows,
    bias,
    bias_type,
    single_output,
    gelu_in,
    grad,
    workspaces,
    workspace_size,
    accumulate,
    *_,
):
    if single_output:
        outs = outs[0].split(rows)
    for right, left, out in zip(a, b, outs, strict=True):
        _store(_product(right, transpose_a, left, transpose_b), out, accumulate)
    return bias


def _product(a, transpose_a, b, transpose_b):
    """The arguments are in cuBLAS's column-major terms, so in torch's this is b @ a."""
    right = values_of(a, "rowwise" if transpose_a else "columnwise").flatten(0, -2)
    left = values_of(b, "columnwise" if transpose_b else "rowwise")
    if transpose_b:
        left = left.flatten(0, -2).T
    return (left @ (right.T if transpose_a else right)).cuda()


def _store(product, out, accumulate):
    product = product.view(out.shape)
    out.copy_(out + product if accumulate else product)
