package e2e

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/sendling/sendling/internal/kubetest"
)

// rolePod does a kubelet's work for a Deployment of deploy/istio. Its containers are processes
// that share one folder as their root.
type rolePod struct {
	t                   *testing.T
	cluster             *kubetest.Cluster
	namespace, name, ip string
	root                string
}

type roleFieldRef struct{ FieldRef struct{ FieldPath string } }

type roleTemplate struct {
	Metadata struct{ Labels, Annotations map[string]string }
	Spec     struct {
		ServiceAccountName string
		InitContainers     []roleContainer
		Containers         []roleContainer
		Volumes            []roleVolume
	}
}

type roleContainer struct {
	Name          string
	Command, Args []string
	Env           []struct {
		Name, Value string
		ValueFrom   roleFieldRef
	}
	VolumeMounts []struct{ Name, MountPath string }
}

type roleVolume struct {
	Name      string
	ConfigMap *struct {
		Name     string
		Optional bool
	}
	Secret    *struct{ SecretName string }
	Projected struct {
		Sources []struct {
			ServiceAccountToken struct{ Path, Audience string }
		}
	}
	DownwardAPI struct {
		Items []struct {
			Path string
			roleFieldRef
		}
	}
}

func newRolePod(t *testing.T, cluster *kubetest.Cluster, namespace, name, ip string) *rolePod {
	// The root is short, since it leads to Unix sockets.
	return &rolePod{t: t, cluster: cluster, namespace: namespace, name: name, ip: ip, root: filepath.Dir(socketPath(t))}
}

// example returns a file of deploy/istio. It changes only what a container would: paths, and the user.
func (p *rolePod) example(name string) string {
	return strings.NewReplacer(
		"/usr/local/bin/sendling", must(buildSendling())(p.t), "/usr/local/bin/pilot-agent", os.Getenv(pilotAgentVariable),
		"unix:///run/", "unix://"+p.root+"/run/", "file: /run/", "file: "+p.root+"/run/", "-c, /etc/", "-c, "+p.root+"/etc/",
		"uid: 1337", fmt.Sprint("uid: ", os.Getuid()),
	).Replace(string(must(os.ReadFile("../deploy/istio/" + name))(p.t)))
}

func (p *rolePod) apply(names ...string) {
	for _, name := range names {
		p.cluster.Apply(p.t, p.example(name))
	}
}

func (p *rolePod) deployment() kubetest.Ref {
	return kubetest.Ref{APIVersion: "apps/v1", Kind: "Deployment", Namespace: p.namespace, Name: p.name}
}

// patch is kubectl patch.
func (p *rolePod) patch(name string) {
	var tree map[string]any
	if err := yaml.Unmarshal([]byte(p.example(name)), &tree); err != nil {
		p.t.Fatal(err)
	}
	p.cluster.Do(p.t, http.MethodPatch, p.cluster.Path(p.t, p.deployment()), "application/strategic-merge-patch+json", string(must(json.Marshal(tree))(p.t)))
}

func (p *rolePod) template() roleTemplate {
	var deployment struct {
		Spec struct{ Template roleTemplate }
	}
	data, _ := p.cluster.Get(p.t, p.deployment())
	if err := json.Unmarshal(data, &deployment); err != nil {
		p.t.Fatal(err)
	}
	return deployment.Spec.Template
}

// schedule tells the cluster of the Pod, as an endpoint of the Service of the Deployment's name.
func (p *rolePod) schedule(portName string, port int) {
	template := p.template()
	p.cluster.Apply(p.t, fmt.Sprintf(`
apiVersion: v1
kind: Pod
metadata: {namespace: %[1]s, name: %[2]s-0, labels: %[3]s}
spec: {serviceAccountName: %[4]s, containers: [{name: istio-proxy, image: none}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {namespace: %[1]s, name: %[2]s, labels: {kubernetes.io/service-name: %[2]s}}
addressType: IPv4
ports: [{name: %[5]s, port: %[6]d}]
endpoints: [{addresses: [%[7]s], conditions: {ready: true}, targetRef: {kind: Pod, namespace: %[1]s, name: %[2]s-0}}]`,
		p.namespace, p.name, must(json.Marshal(template.Metadata.Labels))(p.t), template.Spec.ServiceAccountName, portName, port, p.ip))
	p.cluster.PatchStatus(p.t, kubetest.Ref{APIVersion: "v1", Kind: "Pod", Namespace: p.namespace, Name: p.name + "-0"},
		fmt.Sprintf(`{phase: Running, podIP: %s, podIPs: [{ip: %[1]s}], conditions: [{type: Ready, status: "True"}]}`, p.ip))
}

func (p *rolePod) field(template roleTemplate, ref roleFieldRef) string {
	return map[string]string{
		"metadata.name": p.name + "-0", "metadata.namespace": p.namespace, "status.podIP": p.ip,
		"spec.serviceAccountName": template.Spec.ServiceAccountName,
		"metadata.labels":         roleDownwardText(template.Metadata.Labels), "metadata.annotations": roleDownwardText(template.Metadata.Annotations),
	}[ref.FieldRef.FieldPath]
}

func (p *rolePod) files(template roleTemplate, volume roleVolume) map[string]string {
	data := func(kind, name string, optional bool) (files map[string]string) {
		eventually(p.t, kind+" "+name+" exists", func() bool {
			object, found := p.cluster.Get(p.t, kubetest.Ref{APIVersion: "v1", Kind: kind, Namespace: p.namespace, Name: name})
			if found {
				files = readIstiodKubeReply(p.t, object).Data
			}
			return found || optional
		})
		return files
	}
	files := make(map[string]string)
	switch {
	case volume.ConfigMap != nil:
		return data("ConfigMap", volume.ConfigMap.Name, volume.ConfigMap.Optional)
	case volume.Secret != nil:
		for name, encoded := range data("Secret", volume.Secret.SecretName, false) {
			files[name] = string(must(base64.StdEncoding.DecodeString(encoded))(p.t))
		}
	}
	for _, source := range volume.Projected.Sources {
		files[source.ServiceAccountToken.Path] = p.cluster.Token(p.t, p.namespace, template.Spec.ServiceAccountName, source.ServiceAccountToken.Audience)
	}
	for _, item := range volume.DownwardAPI.Items {
		files[item.Path] = p.field(template, item.roleFieldRef)
	}
	return files
}

// mount writes a container's volumes, or brings them up to date.
func (p *rolePod) mount(name string) (roleTemplate, roleContainer) {
	template := p.template()
	for _, container := range slices.Concat(template.Spec.InitContainers, template.Spec.Containers) {
		if container.Name != name {
			continue
		}
		for _, mount := range container.VolumeMounts {
			if err := os.MkdirAll(p.root+mount.MountPath, 0o700); err != nil {
				p.t.Fatal(err)
			}
			for _, volume := range template.Spec.Volumes {
				if volume.Name == mount.Name {
					for file, content := range p.files(template, volume) {
						swapFile(p.t, filepath.Join(p.root, mount.MountPath, file), content)
					}
				}
			}
		}
		return template, container
	}
	p.t.Fatalf("the Deployment has no container %q", name)
	return template, roleContainer{}
}

func (p *rolePod) run(name string, moreArgs ...string) *proxy {
	template, container := p.mount(name)
	cmd := exec.Command(container.Command[0], append(container.Args, moreArgs...)...)
	// No name resolves here, and without CLOUD_PLATFORM pilot-agent would look for metadata servers.
	cmd.Dir, cmd.Env = p.root, []string{
		"CLOUD_PLATFORM=none", "GORACE=atexit_sleep_ms=0", "ISTIOD_SAN=" + istiodName,
		`PROXY_CONFIG={"discoveryAddress": "` + realIstiodAddress + `", "terminationDrainDuration": "8s"}`,
	}
	for _, variable := range container.Env {
		cmd.Env = append(cmd.Env, variable.Name+"="+variable.Value+p.field(template, variable.ValueFrom))
	}
	running := &proxy{t: p.t, cmd: cmd, exited: make(chan struct{})}
	cmd.Stdout, cmd.Stderr = &running.stdout, &running.stderr
	if err := cmd.Start(); err != nil {
		p.t.Fatal(err)
	}
	go func() {
		_ = cmd.Wait()
		close(running.exited)
	}()
	p.t.Cleanup(func() {
		if running.stopAndInspect(); p.t.Failed() {
			p.t.Logf("the output of %s:\n%s", name, running.stdout.String())
		}
	})
	return running
}

// startProxy runs the container istio-proxy, and waits as its readiness probe would.
func (p *rolePod) startProxy(withAgent bool) *proxy {
	var args []string
	if withAgent {
		p.patch(p.name + "-agent.patch.yaml")
		// Istio's image has the template here.
		template := must(os.ReadFile(istioSourceFile("tools/packaging/common/envoy_bootstrap.json")))(p.t)
		roleMount(p.t, p.root+"/var/lib/istio/envoy/envoy_bootstrap_tmpl.json", string(template))
		args = []string{"--proxyLogLevel", "info"}
	}
	running := p.run("istio-proxy", args...)
	running.adminURL = "http://127.0.0.1:15000"
	p.t.Cleanup(running.inspectAdminPages)
	eventually(p.t, "the Pod is ready", func() bool {
		if running.hasExited() {
			p.t.Fatal("the container exited")
		}
		return p.isReady()
	})
	return running
}

func (p *rolePod) isReady() bool {
	probe := newClient(p.t, p.ip+":15021", h1, nil)
	got, err := probe.try(probe.request(http.MethodGet, "/healthz/ready", nil, "Connection", "close"))
	return err == nil && got.status == http.StatusOK
}

// wantMetric waits for a line with all of the parts on both of the Pod's ports for metrics.
func (p *rolePod) wantMetric(parts ...string) {
	p.t.Helper()
	for _, port := range []string{":15020", ":15090"} {
		scraper := newClient(p.t, p.ip+port, h1, nil)
		eventually(p.t, fmt.Sprint(port, " has ", parts), func() bool {
			return roleCountLines(scraper.get("/stats/prometheus").body, parts...) > 0
		})
	}
}
