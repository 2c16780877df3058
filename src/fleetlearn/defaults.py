"""Defaults that the command line shows. They stand apart so that `--help` imports no numerical library."""

SCENARIO, SCENARIO_FILE, METHODS, CHECKPOINT_S = "city", "scenario.toml", ("local", "gossip", "lbchat"), 30
DRIVER, ROUTES, ROUTE_SEED, DENSITY = "models", 200, 0, 1.2
"""Of the driving tests."""
POLICY, SOLVER = "optimal", "exact"
MAX_BLUR_PX, WEIGHT, MAX_UPLOAD_J = 16.0, 0.5, 5.0
"""Of allocation, for which its paper gives none."""
ROLE, CERTIFICATE_DAYS = "vehicle", 730
"""Of enrolment."""
