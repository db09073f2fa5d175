"""Any method's update on dense rows, traced by JAX and compiled into a kernel.

`stand_ins` marks where the update meets the data, `graph` flattens its jaxpr, and `analysis` splits
that in two. What all seeds share, `shared` tabulates with XLA. Each seed's own work becomes a
`rule`, for which `writer` and `batches` write the code. `kernel` holds the seeds and runs it.
"""
