"""Vehicle selection and resource allocation at one edge server (Xiao et al.), as functions on arrays."""
