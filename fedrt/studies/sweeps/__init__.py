"""The tables and studies of FedZoo-Bench and FedBench, each as a sweep file."""
