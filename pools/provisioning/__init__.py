"""Creating and deleting the machines of workers, and deciding how many a pool needs."""
