package e2e

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// replayObject is a JSON object of a capture, which is edited without a schema so that
// nothing that istiod sent is lost on the way.
type replayObject = map[string]any

// replayCapture reads a file that was recorded from a real istiod or pilot-agent.
func replayCapture[T any](t *testing.T, name string) (content T) {
	t.Helper()
	data, err := os.ReadFile(filepath.Join("../../shared/istio/captures", name))
	if err != nil && os.Getenv("CI") == "" {
		t.Skipf("Istio's captures are absent: %v", err)
	}
	if err := json.Unmarshal(must(data, err)(t), &content); err != nil {
		t.Fatal(err)
	}
	return content
}

// replayResources returns what the named responses of a role hold.
func replayResources(t *testing.T, role string, responses ...string) (all []replayObject) {
	t.Helper()
	for _, name := range responses {
		all = append(all, replayCapture[struct{ Resources []replayObject }](t, role+"/"+name+".json").Resources...)
	}
	return all
}

// replayVisit calls visit with each object below node that is the value of a field of this name.
func replayVisit(node any, field string, visit func(replayObject)) {
	switch node := node.(type) {
	case []replayObject:
		for _, item := range node {
			replayVisit(item, field, visit)
		}
	case []any:
		for _, item := range node {
			replayVisit(item, field, visit)
		}
	case replayObject:
		for name, value := range node {
			if object, ok := value.(replayObject); ok && name == field {
				visit(object)
			}
			replayVisit(value, field, visit)
		}
	}
}

func replayTypeOf(resource replayObject) string { return resource["@type"].(string) }

// replayBootstrap is pilot-agent's for a role. That of the gateway was captured, and a
// waypoint's differs by its node and by the extension that looks workloads up.
func replayBootstrap(t *testing.T, role string) replayObject {
	t.Helper()
	bootstrap := replayCapture[replayObject](t, "gateway/agent-bootstrap.json")
	if role != "gateway" {
		bootstrap["node"] = replayCapture[replayObject](t, role+"/node.json")
	}
	if role == "waypoint" {
		bootstrap["bootstrap_extensions"] = append(bootstrap["bootstrap_extensions"].([]any), replayObject{
			"name": "metadata_discovery", "typed_config": replayObject{
				"@type": "type.googleapis.com/udpa.type.v1.TypedStruct", "type_url": "type.googleapis.com/istio.workload.BootstrapExtension",
				"value": replayObject{"config_source": replayObject{"ads": replayObject{}}},
			},
		})
	}
	return bootstrap
}

// replayStatically adds resources to a bootstrap. Routes, endpoints and secrets take the place of the references to them.
func replayStatically(bootstrap replayObject, resources []replayObject) {
	static, named := bootstrap["static_resources"].(replayObject), make(map[string]map[any]replayObject)
	for _, resource := range resources {
		typeURL := replayTypeOf(resource)
		delete(resource, "@type")
		if list := map[string]string{ldsType: "listeners", cdsType: "clusters", sdsType: "secrets"}[typeURL]; list != "" {
			others, _ := static[list].([]any)
			static[list] = append(others, resource)
		}
		if named[typeURL] == nil {
			named[typeURL] = make(map[any]replayObject)
		}
		named[typeURL][resource["name"]], named[typeURL][resource["cluster_name"]] = resource, resource
	}
	replayVisit(static, "typed_config", func(filter replayObject) {
		if rds, ok := filter["rds"].(replayObject); ok && named[rdsType] != nil {
			filter["route_config"] = named[rdsType][rds["route_config_name"]]
			delete(filter, "rds")
		}
	})
	for cluster := range maps.Values(named[cdsType]) {
		if endpoints := named[edsType][cluster["name"]]; endpoints != nil && cluster["type"] == "EDS" {
			cluster["type"], cluster["load_assignment"] = "STATIC", endpoints
			delete(cluster, "eds_cluster_config")
		}
	}
	replayVisit(static, "common_tls_context", func(context replayObject) {
		references, _ := context["tls_certificate_sds_secret_configs"].([]any)
		replayVisit(context, "validation_context_sds_secret_config", func(bundle replayObject) { references = append(slices.Clip(references), bundle) })
		for _, reference := range references {
			if reference := reference.(replayObject); named[sdsType][reference["name"]] != nil {
				delete(reference, "sds_config")
			}
		}
	})
}

// replaySecrets returns the gateway's secrets from istiod, each with what pem gives for its name.
func replaySecrets(t *testing.T, pem func(name string) (certificates, key []byte)) []replayObject {
	secrets := replayResources(t, "gateway", "sds")
	for _, secret := range secrets {
		certificates, key := pem(secret["name"].(string))
		for field, content := range map[string][]byte{"trusted_ca": certificates, "certificate_chain": certificates, "private_key": key} {
			replayVisit(secret, field, func(source replayObject) { source["inline_bytes"] = content })
		}
	}
	return secrets
}

func replayValidate(t *testing.T, role string, resources []replayObject) (output string, err error) {
	bootstrap := replayBootstrap(t, role)
	replayStatically(bootstrap, resources)
	path := writeFile(t, "envoy-rev.json", string(must(json.MarshalIndent(bootstrap, "", " "))(t)))
	combined, err := sendling(t, "--mode", "validate", "-c", path).CombinedOutput()
	return string(combined), err
}

func TestIstioCapturesValidateInTheAgentsBootstrap(t *testing.T) {
	t.Parallel()
	ca := newCA(t, "ca")
	leaf := issue(t, ca, "leaf")
	for _, responses := range []string{
		"gateway lds cds", "gateway lds cds rds eds sds", "gateway lds-remote-jwks cds rds eds", "gateway lds cds-no-ambient",
		"waypoint lds cds", "waypoint lds cds eds", "waypoint lds-baggage cds-baggage eds",
	} {
		t.Run(responses, func(t *testing.T) {
			plain, withSecrets := strings.CutSuffix(responses, " sds")
			names := strings.Fields(plain)
			resources := replayResources(t, names[0], names[1:]...)
			if strings.HasSuffix(plain, "no-ambient") {
				// Without ambient, istiod sends neither this listener's cluster nor the listener.
				resources = slices.DeleteFunc(resources, func(r replayObject) bool { return r["name"] == "connect_originate" })
			}
			if withSecrets {
				resources = append(resources, replaySecrets(t, func(name string) ([]byte, []byte) {
					if strings.HasSuffix(name, "-cacert") {
						return ca.PEM(), nil
					}
					return leaf.CertPEM, leaf.KeyPEM
				})...)
			}
			output, err := replayValidate(t, names[0], resources)
			if err != nil || strings.Contains(output, "warning") {
				t.Errorf("%v:\n%s", err, output)
			}
		})
	}
}

func TestIstioSidecarCaptureDoesNotValidate(t *testing.T) {
	t.Parallel()
	output, err := replayValidate(t, "sidecar", replayResources(t, "sidecar", "lds", "cds"))
	wantEqual(t, "it is refused", err != nil, true)
	wantContains(t, "the output", output,
		`listener "virtualInbound": Istio's sidecar role is not supported; run Sendling as a gateway or a waypoint`,
		`listener "virtualOutbound": Istio's sidecar role is not supported`)
	wantEqual(t, "warnings", strings.Count(output, "node.id: Istio's sidecar role is not supported"), 1)
}
