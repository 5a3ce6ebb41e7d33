# The server as one pod: nginx, two web processes and the scheduler. kustomization.yaml adds the settings.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: home}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 100Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: skyweb}
spec:
  strategy: {type: Recreate}  # No old process may run while the new one migrates.
  selector: {matchLabels: {app: skyweb}}
  template:
    metadata:
      labels: {app: skyweb}
      annotations: {kubectl.kubernetes.io/default-container: scheduler}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # Service links would add variables named SKYWEB_*.
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # Otherwise each start would make the key files group-readable.
      initContainers:
        - &skyweb
          name: migrate
          image: skyweb
          args: [skyweb, manage, migrate]
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: secret-settings, optional: true}
          volumeMounts: [{name: home, mountPath: /var/lib/skyweb}]
          resources: {requests: {cpu: 100m, memory: 256Mi}}
          securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      containers:
        - <<: *skyweb
          name: web-1
          args: [daphne, --verbosity=0, --port=8001, "skyweb.asgi:application"]
        - <<: *skyweb
          name: web-2
          args: [daphne, --verbosity=0, --port=8002, "skyweb.asgi:application"]
        - <<: *skyweb
          name: scheduler
          args: [skyweb, manage, scheduler]
        - name: proxy
          image: docker.io/library/nginx:1.28
          readinessProbe:
            httpGet: {scheme: HTTPS, port: 443, path: /api/v1/health}  # Under a path, put that first.
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - {name: nginx, mountPath: /etc/nginx/conf.d}
            - {name: tls, mountPath: /etc/skyweb/tls}
          resources: {requests: {cpu: 50m, memory: 64Mi}}
      volumes:
        - {name: home, persistentVolumeClaim: {claimName: home}}
        - {name: nginx, configMap: {name: nginx}}
        - name: tls
          secret:
            secretName: tls
            items: [{key: tls.crt, path: fullchain.pem}, {key: tls.key, path: privkey.pem}]
---
apiVersion: v1
kind: Service
metadata: {name: skyweb}
spec:
  type: LoadBalancer
  externalTrafficPolicy: Local  # Keeps clients' addresses, for the lock-out and the audit log.
  publishNotReadyAddresses: true  # One container's restart must not cut off the others.
  selector: {app: skyweb}
  ports: [{name: http, port: 80}, {name: https, port: 443}]
