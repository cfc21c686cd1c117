"""FedZoo-Bench and FedBench again, beside their published figures. reproduce.py runs it."""
