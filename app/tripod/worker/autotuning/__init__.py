"""Autotuning: while a model answers on one engine, its worker times the others and moves it to the fastest."""
