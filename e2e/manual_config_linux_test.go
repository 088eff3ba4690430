package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/maxmind/mmdbwriter/mmdbtype"
	"go.yaml.in/yaml/v3"

	"github.com/sendling/sendling/internal/devca"
)

// manualFolder is a reader's working directory, with the files that the manual takes for granted.
type manualFolder struct {
	t          *testing.T
	dir, token string
	ca         *devca.CA
}

var manualFileName = regexp.MustCompile(`^# (\S+\.yaml)\n`)

// newManualFolder also has each block that starts with a file's name, as in "# egress.yaml".
func newManualFolder(t *testing.T) *manualFolder {
	f := &manualFolder{t: t, dir: filepath.Dir(socketPath(t)), token: newSecret(), ca: newCA(t, "the manual's CA")}
	leaf, roots := issue(t, f.ca, "proxy.test", "spiffe://prod/ns/pay/sa/api"), string(f.ca.PEM())
	for _, name := range []string{"token", "jwt", "client-secret"} {
		f.put(name, f.token+"\n")
	}
	for _, name := range []string{"ca.pem", "roots.pem", "mesh-roots.pem", "callers.pem", "clients.pem", "billing-ca.pem"} {
		f.put(name, roots)
	}
	for _, name := range []string{"tls", "proxy"} {
		f.put(name+".crt", string(leaf.CertPEM))
		f.put(name+".key", string(leaf.KeyPEM))
	}
	for _, page := range must(readManual())(t) {
		for _, block := range page.blocks {
			if name := manualFileName.FindStringSubmatch(block.text); name != nil {
				f.put(name[1], block.text)
			}
		}
	}
	return f
}

func (f *manualFolder) read(name string) string {
	return string(must(os.ReadFile(filepath.Join(f.dir, name)))(f.t))
}

func (f *manualFolder) put(name, content string) {
	f.t.Helper()
	name = filepath.Join(f.dir, name)
	wantEqual(f.t, "making a folder", os.MkdirAll(filepath.Dir(name), 0o700), nil)
	wantEqual(f.t, "writing", os.WriteFile(name, []byte(content), 0o600), nil)
}

// environment has nothing of the test's own but PATH, so no proxy and no real token.
func (f *manualFolder) environment() []string {
	return []string{
		"PATH=" + filepath.Dir(must(buildSendling())(f.t)) + ":" + f.dir + ":" + os.Getenv("PATH"), "HOME=" + f.dir,
		"SSL_CERT_FILE=" + filepath.Join(f.dir, "roots.pem"), "GITHUB_TOKEN=" + f.token, "ACTIONS_ID_TOKEN_REQUEST_TOKEN=" + f.token,
	}
}

var manualSystemPath = regexp.MustCompile(`/(etc|var)/[\w./-]+`)

// localise puts stand-ins for the system's files that a configuration names into the folder.
func (f *manualFolder) localise(config string) string {
	return manualSystemPath.ReplaceAllStringFunc(config, func(name string) string {
		switch filepath.Ext(name) {
		case ".pem":
			return "roots.pem"
		case ".mmdb":
			return geoipDatabase(f.t, mmdbtype.Map{})
		}
		if strings.HasSuffix(name, "token") {
			return "token"
		}
		return f.dir
	})
}

// wantAccepted runs a command that opens no socket.
func (f *manualFolder) wantAccepted(config string, environment []string, args ...string) {
	f.t.Helper()
	f.put("checked.yaml", f.localise(config))
	cmd := sendling(f.t, args...)
	// Some fragments are meant for a Pod.
	environment = append(environment, "KUBERNETES_SERVICE_HOST=127.0.0.1", "KUBERNETES_SERVICE_PORT=1")
	cmd.Dir, cmd.Env = f.dir, append(f.environment(), environment...)
	if output, err := cmd.CombinedOutput(); err != nil {
		f.t.Errorf("sendling %s: %v\n%s\nchecked.yaml:\n%s", strings.Join(args, " "), err, output, config)
	}
}

// manualSlot marks the place of a block's fields or items, in a file that is in flow style.
const manualSlot = "THE-BLOCK"

func setInto(t *testing.T, whole string, b manualBlock) string {
	if !strings.Contains(whole, manualSlot) {
		t.Fatalf("there is no place for the block in %s", whole)
	}
	var document any // It is whatever YAML the page has.
	wantEqual(t, "reading the block", yaml.Unmarshal([]byte(b.text), &document), nil)
	flow := string(must(json.Marshal(document))(t))
	return strings.Replace(whole, manualSlot, flow[1:len(flow)-1], 1)
}

// validIn is for a part of a bootstrap or of a short file.
func validIn(whole string) manualCheck {
	return func(t *testing.T, b manualBlock) {
		t.Parallel()
		f := newManualFolder(t)
		f.put("users.htpasswd", "alice:{SHA}"+strings.Repeat("A", 27)+"=\n")
		f.wantAccepted(setInto(t, whole, b), nil, "--mode", "validate", "-c", "checked.yaml")
	}
}

// validOver is for the top level of a bootstrap, which adds to base.
func validOver(base string) manualCheck {
	return func(t *testing.T, b manualBlock) {
		t.Parallel()
		f := newManualFolder(t)
		f.wantAccepted(base, nil, "--mode", "validate", "-c", "checked.yaml", "--config-yaml", f.localise(b.text))
	}
}

// validForTheTokenServer is for a part of its file.
func validForTheTokenServer(whole string) manualCheck {
	return func(t *testing.T, b manualBlock) {
		t.Parallel()
		newManualFolder(t).wantAccepted(setInto(t, whole, b), nil, "sds", "--check", "-c", "checked.yaml")
	}
}

func validOutsidePeers(t *testing.T, b manualBlock) {
	t.Parallel()
	newManualFolder(t).wantAccepted(b.text, []string{
		"PROXY_WORKLOAD_INFO=shop/vm-0/web", "XDS_ROOT_CA=roots.pem", "CA_ROOT_CA=roots.pem", "TOKEN_URL=http://127.0.0.1:1/",
		"SENDLING_OUTSIDE_PEERS=checked.yaml",
	}, "mesh", "--print-bootstrap")
}

// usedByTheCommandsBelow is for a block that names its file, which a command of the same page must use.
func usedByTheCommandsBelow(t *testing.T, b manualBlock) {
	t.Parallel()
	name := manualFileName.FindStringSubmatch(b.text)
	if name == nil {
		t.Fatal("the block does not start with its file's name")
	}
	for _, other := range must(readManual())(t)[b.page].blocks {
		if other.line > b.line && other.anchor == b.anchor && strings.Contains(other.text, "-c "+name[1]) {
			return
		}
	}
	t.Errorf("no command below it uses %s", name[1])
}

// foreignYAML is for another program's file, which is only parsed.
func foreignYAML(reason string) manualCheck {
	return func(t *testing.T, b manualBlock) {
		t.Parallel()
		t.Log("only parsed:", reason)
		wantEqual(t, "reading the block", yaml.Unmarshal([]byte(b.text), new(map[string]yaml.Node)), nil)
	}
}

// manualBootstrap adds the clusters and secrets that fragments refer to. Its ADS is on the cluster "plane".
func manualBootstrap(b bootstrap) string {
	for name := range strings.FieldsSeq(`up plane agent api api-next authz billing-elsewhere billing-here collector database example
		gateway idp istiod limits locator media processor resolvers`) {
		b.clusters = append(b.clusters, cluster{name: name, endpoints: []string{"127.0.0.1:1"}, protocol: h2})
	}
	for name := range strings.FieldsSeq("client-secret cookie-key github-token peer-token proxy-password") {
		b.secrets = append(b.secrets, staticToken(name, "{filename: token}"))
	}
	for certificate, bundle := range map[string]string{"workload": "peer-ca", "default": "ROOTCA"} {
		b.secrets = append(b.secrets,
			fmt.Sprintf("{name: %s, tls_certificate: {certificate_chain: {filename: tls.crt}, private_key: {filename: tls.key}}}", certificate),
			fmt.Sprintf("{name: %s, validation_context: {trusted_ca: {filename: roots.pem}}}", bundle))
	}
	return b.String()
}

// addToList puts an item first among a bootstrap's listeners or clusters.
func addToList(bootstrap, kind, item string) string {
	return strings.Replace(bootstrap, kind+": [", kind+": ["+item+", ", 1)
}
