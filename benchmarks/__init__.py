"""turnchain against its peers, in one run: python run.py bench"""
