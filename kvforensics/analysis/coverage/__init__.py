"""What was observed, and who can therefore be cleared. Every verdict, status, letter and comparison asks here.

Less evidence never clears more, and a doubt has bounds: a gap casts doubt on the requests in flight in it, and on the
text whose KV lay in its pools. Whoever is cleared is cleared for named spans of time that hold no gap.
"""
