"""Put a ``ModalModel`` together from data, in each of its forms, before any training."""
