"""RabbitMQ: queues, consuming and publishing."""
