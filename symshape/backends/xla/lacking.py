"""What torch_xla runs on the host, gets wrong, or fails on inside a block."""

LACKING = frozenset(
    (
        # It runs these on the host, for some arguments at least.
        *("logaddexp", "logaddexp2", "fmax", "fmin", "exp2", "isposinf", "heaviside", "nansum"),
        *("huber_loss", "huber_loss_backward", "_ctc_loss", "cdist", "quantile", "searchsorted"),
        *("logcumsumexp", "cummax", "cummin", "scatter_reduce", "index_reduce", "masked_scatter"),
        *("nonzero_static", "addmv", "upsample", "adaptive_avg_pool", "adaptive_max_pool"),
        *("torchvision::roi_align", "torchvision::_roi_align_backward"),
        *("histc", "_grouped_mm"),
        *("im2col", "col2im", "grid_sampler", "_fft_r2c", "_weight_norm", "unfold_backward"),
        *("addmm", "addbmm", "linalg_cross", "_fft_c2c"),
        *("linalg_solve_triangular", "cholesky_solve", "cholesky_inverse"),
        *("signbit", "copysign", "hypot", "sinc", "round", "angle", "complex", "polar"),
        *("cauchy", "geometric", "log_normal", "lgamma", "mvlgamma", "digamma", "polygamma", "i0"),
        *(f"special_{name}" for name in ("entr", "xlog1py", "zeta", "erfcx", "log_ndtr", "ndtri")),
        *(f"special_{name}" for name in ("i0e", "i1", "i1e")),
        *("special_modified_bessel_i0", "special_modified_bessel_i1"),
        "factorizations",  # QR and LU
        "gaussian_nll_loss",  # reads the device, to check the variance
        *("cumsum", "cumprod"),  # accumulate booleans as booleans, and cannot compile if empty
        "empty tensors",  # `roll` of one kills the process, and `gather` and `logsumexp` assert
        "scatter",  # is unsafe on a TPU, and spreads a number over its input and not its index
        *("div", "floor_divide"),  # take integers through float32
        "complex abs",  # keeps the complex dtype
        "complex128 reads",  # drop the imaginary part of what the device has computed
        "masked_fill",  # takes a number in as a float64
        "fill",  # reads a value that is a tensor
        "index_select",  # aborts the process if the indices come from topk
        "count_nonzero",  # keeps the input's dtype, and mistakes the dimensions
        *("clamp_min", "clamp_max"),  # cannot broadcast a bound of lower rank
        *("_linalg_svd", "linalg_pinv"),  # give the results for a batch the wrong shapes
        "linalg_inv_ex",  # gives an `info` that means nothing
        "_linalg_slogdet",  # leaves out the factors that its backward needs
        "elu_backward",  # takes its input for the result
        "avg_pool.divisor_override",  # also divides by the share of a window that is not padding
        "amax",  # starts from the lowest finite number, as max, amin and min do from theirs
        "native_batch_norm",  # keeps a biased running variance, and has no backward in evaluation
        "float16 totals",  # counts and squares overflow, where eager's kernels widen
        "max_pool",  # asserts while functionalization is held back
        "rnn",  # unrolls recurrent layers, and so compiles each step of a sequence
        "einsum",  # its autograd kernel cannot take a tracked tensor
        *("native_layer_norm", "scaled_dot_product_attention"),  # are split up with plain sizes
    )
)
