apiVersion: 1
providers:
  - name: sdcp
    folder: sdcp
    type: file
    options:
      path: /var/lib/grafana/dashboards
