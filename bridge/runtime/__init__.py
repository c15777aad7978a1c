"""Keeps compiled segments ready to run, whatever inputs arrive."""
