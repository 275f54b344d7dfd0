"""Private PostgreSQL and RabbitMQ servers, and what runs on them."""
