def adopt_arguments(context, args, kwargs, types):
    return args, kwargs, types
