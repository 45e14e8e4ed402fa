"""What an opened file holds: weights, optimizer state and shard metadata, and the envelope around them.

Start at `envelope`, which finds those structures. `keys` chooses among several, `part_files` records the choice, and
`same_save` compares the files of one save. `plain_data` turns the rest into values that `torch.load` accepts.
"""
