"""Will this checkpoint serve here?"""
