"""Actions that launch, cancel, retry and rerun jobs. The API, the pages and the admin all call these."""
