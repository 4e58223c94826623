# One engine on one GPU. docs/deploying.md has the steps, and says how far this was tried.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: jaxserve-cache
spec:
  # The weights and the compiled programs, so that a restart neither downloads nor compiles.
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jaxserve
spec:
  replicas: 1
  strategy:
    type: Recreate # The old pod holds the GPU and the volume.
  progressDeadlineSeconds: 2400
  selector:
    matchLabels:
      app: jaxserve
  template:
    metadata:
      labels:
        app: jaxserve
    spec:
      # Longer than the preStop sleep, --shutdown-timeout and 10 seconds together.
      terminationGracePeriodSeconds: 90
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: jaxserve
          image: jaxserve:local # Built from the Dockerfile. Put your registry's name for it here.
          args:
            - serve
            - Qwen/Qwen3-8B
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=60
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: jaxserve, key: api-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: jaxserve, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: cache, mountPath: /cache}
          # The port refuses connections until every program is compiled. This allows 30 minutes
          # for that and the download, and the other probes begin only once it has passed.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 6 # /health itself waits 5 seconds for the engine.
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 6
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 6
            failureThreshold: 6
          lifecycle:
            preStop: # The Service stops sending requests before the server stops taking them.
              exec:
                command: [sleep, "5"]
      volumes:
        - name: cache
          persistentVolumeClaim:
            claimName: jaxserve-cache
---
apiVersion: v1
kind: Service
metadata:
  name: jaxserve
spec:
  selector:
    app: jaxserve
  ports:
    - {name: http, port: 8000, targetPort: http}
