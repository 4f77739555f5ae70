"""Formulas on one element, and their checked passes over many arrays."""
