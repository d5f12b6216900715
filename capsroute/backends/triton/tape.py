new_tape=None
