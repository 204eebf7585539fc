"""The paper's tables, figures and claims: the runs that each needs, and what it reads in them."""
