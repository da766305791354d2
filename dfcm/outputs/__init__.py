"""Write per-row results atomically: a killed job commits nothing, and its rerun resumes.

commit       the protocol: check the target, lock, stage, replace, write the commit marker
workspace    the hidden work directory, its lock and its claim
staging      write blocks to the staging directory, with a receipt for each
replacement  the order of the renames, deletes and fsyncs that move staged files into place
manifest     which existing files dfcm wrote, and whether they are intact, damaged or edited
schemas      the stored keys and types of commit markers, receipts and the other records
registry     the output formats and the writer protocol, which each *_writer module implements
"""
