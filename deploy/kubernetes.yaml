# rollserve keys add team --file keys.json && kubectl create secret generic rollserve-keys --from-file=keys.json
# Then name your own build of the image below.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollserve
spec:
  replicas: 1
  selector:
    matchLabels: {app: rollserve}
  template:
    metadata:
      labels: {app: rollserve}
    spec:
      terminationGracePeriodSeconds: 40
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: rollserve
          image: rollserve
          ports:
            - {name: http, containerPort: 8080}
          env:
            - {name: HF_MODEL_ID, value: HuggingFaceTB/SmolLM2-360M-Instruct}
            - {name: SERVING_KEYS_FILE, value: /etc/rollserve/keys.json}
            - {name: SERVING_REQUEST_LOG, value: json}
          resources:  # the number of threads follows the limit
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          startupProbe:
            httpGet: {path: /ping, port: http}
            periodSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: {path: /ping, port: http}
          livenessProbe:
            httpGet: {path: /live, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:  # until the Service has stopped sending requests here
              exec: {command: [sleep, "5"]}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /tmp/.cache}
            - {name: keys, mountPath: /etc/rollserve, readOnly: true}
      volumes:
        - name: cache
          emptyDir: {}
        - name: keys
          secret: {secretName: rollserve-keys}
---
apiVersion: v1
kind: Service
metadata:
  name: rollserve
spec:
  selector: {app: rollserve}
  ports:
    - {name: http, port: 8080, targetPort: http}
