import os

# Some machines set this to many years. Over 24 days, the hub's client overflows if a connection is slow to open.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > (TWENTY_DAYS := 20 * 86_400):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(TWENTY_DAYS)
