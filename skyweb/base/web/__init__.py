"""What the pages, the API and Django admin share: middleware, paging, form handling and the ASGI handler."""
