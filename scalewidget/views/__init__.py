"""Records to pictures: the wire protocol, the dashboard and the exports. Private."""
