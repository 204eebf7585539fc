"""A model's outputs on all 2**n masked copies of one input: fast, exact, and for anyone's model.

Start reading at `extracting`, which calls `outputs`.
The fast way, from the top down: `batches`, `sharing`, `rules`, `shared_tensor`, `convolutions`,
`passes`, `tables`, `winograd` and `layouts`.
The care for other people's models: `calling`, `first_call`, `modes`, `restoring`, `conversions`
and `checks`.
"""
