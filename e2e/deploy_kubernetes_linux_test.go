package e2e

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/kubetest"
)

// deployObject has the fields that the test reads, of any kind of object.
type deployObject struct {
	Kind     string
	Metadata struct{ Namespace, Name string }
	Spec     struct {
		Template              json.RawMessage
		Selector, PodSelector json.RawMessage
		Ports                 []struct {
			Port       int
			TargetPort string
		}
	}
}

type deployProbe struct{ HTTPGet struct{ Path, Port string } }

type deployContainer struct {
	Name  string
	Ports []struct {
		Name          string
		ContainerPort int
	}
	StartupProbe, ReadinessProbe, LivenessProbe *deployProbe
}

// deployPod is a Pod of a folder of deploy/kubernetes. A loopback address of its own stands for its network.
type deployPod struct {
	*rolePod
	objects   map[string]deployObject
	container deployContainer
}

func deployDecode[T any](t *testing.T, text []byte) (value T) {
	t.Helper()
	if err := json.Unmarshal(text, &value); err != nil {
		t.Fatalf("%v:\n%s", err, text)
	}
	return value
}

// deployApply fails on an unknown field, and on any warning.
func deployApply(t *testing.T, cluster *kubetest.Cluster, cache, folder string) *deployPod {
	kubectl := exec.Command(needRunProgram(t, "kubectl"), "--kubeconfig", cluster.Kubeconfig(t, cluster.AdminToken, ""), "--cache-dir", cache,
		"apply", "--server-side", "--validate=strict", "--warnings-as-errors", "-o", "json", "-k", "../deploy/kubernetes/"+folder)
	// Its remarks, as on a slow server, must stay out of the JSON.
	var remarks strings.Builder
	kubectl.Stderr = &remarks
	applied, err := kubectl.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", kubectl, err, &remarks)
	}
	p := &deployPod{objects: make(map[string]deployObject)}
	for _, object := range deployDecode[struct{ Items []deployObject }](t, applied).Items {
		p.objects[object.Kind] = object
	}
	deployment := p.objects["Deployment"]
	p.rolePod = newRolePod(t, cluster, deployment.Metadata.Namespace, deployment.Metadata.Name,
		fmt.Sprintf("127.%d.%d.%d", 100+rand.N(100), rand.N(256), 1+rand.N(254)))
	spec := deployDecode[struct {
		Spec struct{ InitContainers, Containers []deployContainer }
	}](t, deployment.Spec.Template).Spec
	p.container = slices.Concat(spec.InitContainers, spec.Containers)[0]
	return p
}

// wantRestricted creates the Pod in a dry run, as it is and then without its seccomp profile.
func (p *deployPod) wantRestricted() {
	template := deployDecode[struct{ Spec json.RawMessage }](p.t, p.objects["Deployment"].Spec.Template)
	pod, path := fmt.Sprintf(`{"metadata": {"name": "trial"}, "spec": %s}`, template.Spec), "/api/v1/namespaces/"+p.namespace+"/pods?dryRun=All"
	p.cluster.Do(p.t, http.MethodPost, path, "", pod)
	_, refusal := p.cluster.Try(p.t, http.MethodPost, path, "", strings.ReplaceAll(pod, "seccompProfile", "unknown"))
	wantContains(p.t, "the reply to a looser Pod", string(refusal), "violates PodSecurity", "restricted")
}

func (p *deployPod) wantSelected() {
	t, selected := p.t, map[string]map[string]string{}
	for kind, object := range p.objects {
		switch kind {
		case "Service":
			selected[kind] = deployDecode[map[string]string](t, object.Spec.Selector)
		case "PodDisruptionBudget", "NetworkPolicy":
			selected[kind] = deployDecode[struct{ MatchLabels map[string]string }](t, slices.Concat(object.Spec.Selector, object.Spec.PodSelector)).MatchLabels
		}
	}
	wantEqual(t, p.name+" has a disruption budget", selected["PodDisruptionBudget"] != nil, true)
	for kind, labels := range selected {
		wantEqual(t, "the "+kind+" selects "+p.name, maps.Equal(labels, p.template().Metadata.Labels), true)
	}
}

// deployRights lists all that the holder of a token may do in a namespace or across the cluster.
func deployRights(t *testing.T, cluster *kubetest.Cluster, namespace, token string) (rights []string) {
	api := newClient(t, cluster.Address, h1, &tls.Config{RootCAs: cluster.CA.Pool()})
	got := api.do(api.request(http.MethodPost, "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews",
		strings.NewReader(`{"spec": {"namespace": "`+namespace+`"}}`), "Authorization", "Bearer "+token, "Content-Type", "application/json"))
	wantEqual(t, "the review's status", got.status, http.StatusCreated)
	type rule struct{ Verbs, Resources, ResourceNames, NonResourceURLs []string }
	status := deployDecode[struct {
		Status struct{ ResourceRules, NonResourceRules []rule }
	}](t, []byte(got.body)).Status
	for _, r := range slices.Concat(status.ResourceRules, status.NonResourceRules) {
		rights = append(rights, strings.Join(slices.Concat(r.Verbs, r.Resources, r.ResourceNames, r.NonResourceURLs), " "))
	}
	slices.Sort(rights)
	return rights
}

// wantRights leaves out those that every account has.
func (p *deployPod) wantRights(want ...string) {
	t := p.t
	p.cluster.Apply(t, "{apiVersion: v1, kind: ServiceAccount, metadata: {name: bystander, namespace: "+p.namespace+"}}")
	own, bystander := p.token(), p.cluster.Token(t, p.namespace, "bystander")
	var got []string
	eventually(t, "the roles are in force", func() bool {
		common := deployRights(t, p.cluster, p.namespace, bystander)
		got = slices.DeleteFunc(deployRights(t, p.cluster, p.namespace, own), func(right string) bool { return slices.Contains(common, right) })
		return len(got) >= len(want)
	})
	wantEqual(t, "the rights of "+p.name, strings.Join(got, "; "), strings.Join(want, "; "))
}

func (p *deployPod) token() string {
	return p.cluster.Token(p.t, p.namespace, p.template().Spec.ServiceAccountName)
}

func (p *deployPod) putSecret(name string, data map[string][]byte) {
	p.cluster.Apply(p.t, fmt.Sprintf("{apiVersion: v1, kind: Secret, metadata: {namespace: %s, name: %s}, data: %s}", p.namespace, name, must(json.Marshal(data))(p.t)))
}

// putServing issues the certificate of the Pod's own port.
func (p *deployPod) putServing(ca *devca.CA) {
	leaf := must(ca.Issue(devca.Subject{IPs: []net.IP{net.ParseIP(p.ip)}}))(p.t)
	p.putSecret("serving", map[string][]byte{"tls.crt": leaf.CertPEM, "tls.key": leaf.KeyPEM})
}

func (p *deployPod) port(name string) string {
	for _, port := range p.container.Ports {
		if port.Name == name {
			return fmt.Sprint(p.ip, ":", port.ContainerPort)
		}
	}
	p.t.Fatalf("%s has no port %q", p.name, name)
	return ""
}

// service returns the Service's address in a cluster, and where that leads here.
func (p *deployPod) service() (named, actual string) {
	service := p.objects["Service"]
	return fmt.Sprintf("%s.%s.svc:%d", service.Metadata.Name, p.namespace, service.Spec.Ports[0].Port), p.port(service.Spec.Ports[0].TargetPort)
}

// start runs the container until its probes pass. Each pair of edits must apply to its file.
func (p *deployPod) start(roots *devca.CA, edits ...string) {
	t := p.t
	_, container := p.mount(p.container.Name)
	local := strings.NewReplacer("0.0.0.0", p.ip, "127.0.0.1", p.ip, "/etc/", p.root+"/etc/")
	var args []string
	for _, arg := range container.Args {
		args = append(args, local.Replace(arg))
	}
	file := args[slices.Index(args, "-c")+1]
	text := local.Replace(string(must(os.ReadFile(file))(t)))
	for edit := range slices.Chunk(edits, 2) {
		if !strings.Contains(text, edit[0]) {
			t.Fatalf("%s lacks %q:\n%s", filepath.Base(file), edit[0], text)
		}
		text = strings.ReplaceAll(text, edit[0], edit[1])
	}
	swapFile(t, file, text)

	running := &proxy{t: t, cmd: sendling(t, args...), exited: make(chan struct{})}
	running.cmd.Env = append(running.cmd.Env, "SSL_CERT_FILE="+writeFile(t, "roots.pem", string(roots.PEM())))
	for _, variable := range container.Env {
		running.cmd.Env = append(running.cmd.Env, variable.Name+"="+variable.Value)
	}
	running.cmd.Stdout, running.cmd.Stderr = &running.stdout, &running.stderr
	if err := running.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		_ = running.cmd.Wait()
		close(running.exited)
	}()
	t.Cleanup(running.stopAndInspect)
	for _, probe := range []*deployProbe{p.container.StartupProbe, p.container.ReadinessProbe, p.container.LivenessProbe} {
		if probe == nil {
			continue
		}
		kubelet := newClient(t, p.port(probe.HTTPGet.Port), h1, nil)
		eventually(t, p.name+" passes the probe "+probe.HTTPGet.Path, func() bool {
			if running.hasExited() {
				t.Fatal(p.name, "exited")
			}
			got, err := kubelet.try(kubelet.request(http.MethodGet, probe.HTTPGet.Path, nil))
			return err == nil && got.status == http.StatusOK
		})
		wantEqual(t, "/quitquitquit on a probe's port", kubelet.do(kubelet.request(http.MethodPost, "/quitquitquit", nil)).status, http.StatusNotFound)
	}
}

func TestDeployKubernetes(t *testing.T) {
	t.Parallel()
	cluster, cache := kubetest.Shared(t), t.TempDir()
	gateway, server, sidecar := deployApply(t, cluster, cache, "egress-gateway"), deployApply(t, cluster, cache, "token-server"), deployApply(t, cluster, cache, "sidecar")
	for _, p := range []*deployPod{gateway, server, sidecar} {
		p.wantRestricted()
		p.wantSelected()
	}
	server.wantRights("create tokenreviews", "list watch secrets credentials")
	gateway.wantRights()
	sidecar.wantRights()

	public, internal := newEgressFolder(t), newCA(t, "cluster")
	api := public.startAPI(nil)
	toMock := []string{"host: api.example.com", "host: " + api.address()}
	sends := func(c *client, token string) bool {
		return c.get("/v1/items").status == http.StatusOK && api.last(t).Header.Get("Authorization") == "Bearer "+token
	}

	token := newSecret()
	server.putServing(internal)
	server.putSecret("credentials", map[string][]byte{"api-token": []byte(token)})
	// A Pod would find the account's token in a fixed folder.
	asItself := fmt.Sprintf("api: {kubeconfig: %q}, ", cluster.Kubeconfig(t, server.token(), server.namespace))
	server.start(public.ca, "kubernetes: {", "kubernetes: {"+asItself, "kubernetes_secret: {", "kubernetes_secret: {"+asItself)
	cluster.Apply(t, fmt.Sprintf("{apiVersion: v1, kind: ConfigMap, metadata: {namespace: %s, name: token-server-ca}, data: {ca.crt: %q}}", sidecar.namespace, internal.PEM()))
	named, actual := server.service()
	sidecar.start(public.ca, append([]string{named, actual}, toMock...)...)
	apiURL := must(url.Parse(sidecar.template().Spec.Containers[0].Env[0].Value))(t)
	app := newClient(t, sidecar.ip+":"+apiURL.Port(), h1, nil)
	eventually(t, "the sidecar sends the token", func() bool { return sends(app, token) })
	token = newSecret()
	server.putSecret("credentials", map[string][]byte{"api-token": []byte(token)})
	eventually(t, "the sidecar sends the next token", func() bool { return sends(app, token) })

	intercepting, password := newCA(t, "egress"), newSecret()
	gateway.putServing(internal)
	gateway.putSecret("intercept-ca", map[string][]byte{"tls.crt": intercepting.PEM(), "tls.key": must(intercepting.KeyPEM())(t)})
	gateway.putSecret("credentials", map[string][]byte{"api-token": []byte(public.token), "apps-password": []byte(password)})
	gateway.start(public.ca, toMock...)
	_, actual = gateway.service()
	roots := internal.Pool()
	roots.AppendCertsFromPEM(intercepting.PEM())
	through := func(password string) *client {
		transport := &http.Transport{
			Proxy:           http.ProxyURL(&url.URL{Scheme: "https", Host: actual, User: url.UserPassword("apps", password)}),
			TLSClientConfig: &tls.Config{RootCAs: roots}, DisableKeepAlives: true,
		}
		return &client{t: t, base: "https://" + api.address(), http: &http.Client{Transport: transport, Timeout: patience}}
	}
	wantEqual(t, "the gateway sends the token", sends(through(password), public.token), true)
	stranger := through("guess")
	_, err := stranger.try(stranger.request(http.MethodGet, "/v1/items", nil))
	wantContains(t, "the error of a wrong password", fmt.Sprint(err), "Proxy Authentication Required")
}
