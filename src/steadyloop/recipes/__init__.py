"""Worked examples that run as `steadyloop train NAME`. Copy one to start a project."""
