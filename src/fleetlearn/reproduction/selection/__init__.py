"""The paper on vehicle selection and resource allocation."""
