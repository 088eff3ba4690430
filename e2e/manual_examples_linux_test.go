package e2e

import (
	"crypto/tls"
	"encoding/base64"
	"io/fs"
	"regexp"
	"strings"
	"testing"

	secretv3 "github.com/envoyproxy/go-control-plane/envoy/service/secret/v3"
	"github.com/golang-jwt/jwt/v5"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
)

var exampleCommand = regexp.MustCompile(`(?m)^#   (.*)`)

// copyExample returns the commands in the example's opening comment.
func (w *manualWorld) copyExample(name string) (script string) {
	text := string(must(fs.ReadFile(checkout, "examples/"+name))(w.t))
	w.put("examples/"+name, text)
	for _, line := range exampleCommand.FindAllStringSubmatch(text, -1) {
		script += line[1] + "\n"
	}
	return script
}

func TestEgressExample(t *testing.T) {
	enterManualWorld(t, func(w *manualWorld) {
		w.follow(w.copyExample("egress.yaml"), prints("api.github.com got [Bearer xxx"))
		w.wantSent("Bearer " + w.token)
		const curl = "sendling run -c examples/egress.yaml -- curl -s "
		prints("raw.githubusercontent.com got []", "Sendling refused this request", "github.com got [Basic xxx")(w, curl+
			"https://raw.githubusercontent.com/ https://github.com/other/site/info/refs https://github.com/acme/site/info/refs")
		w.wantSent("Basic " + base64.StdEncoding.EncodeToString([]byte("x-access-token:"+w.token)))
	})
}

func TestTokenServerExample(t *testing.T) {
	enterManualWorld(t, func(w *manualWorld) {
		script := w.copyExample("sds.yaml")
		w.grantToMe("examples/sds.yaml")
		w.follow(script, prints(), serves, comesToPrint(`"my-token"`))
	})
}

func TestTokenServerFleetExample(t *testing.T) {
	enterManualWorld(t, func(w *manualWorld) {
		t := w.t
		w.copyExample("sds-fleet.yaml")
		w.serve("cp examples/sds-fleet.yaml . && exec sendling sds -c sds-fleet.yaml")
		comesToPrint("200")(w, "curl -s -w '%{http_code}' http://127.0.0.1:9902/ready")
		dial := func(certificates ...tls.Certificate) tokenCaller {
			secured := credentials.NewTLS(&tls.Config{RootCAs: w.ca.Pool(), ServerName: "proxy.test", Certificates: certificates})
			conn := must(grpc.NewClient("127.0.0.1:8234", grpc.WithTransportCredentials(secured), grpc.WithNoProxy()))(t)
			t.Cleanup(func() { _ = conn.Close() })
			return tokenCaller{SecretDiscoveryServiceClient: secretv3.NewSecretDiscoveryServiceClient(conn), t: t, ctx: t.Context()}
		}
		got := dial(issue(t, w.ca, "api", "spiffe://prod/ns/pay/sa/api").TLS).fetch("billing", "billing-ca")
		wantContains(t, "what a workload got", got, "billing=issued", "billing-ca=")
		for branch, granted := range map[string]bool{"main": true, "other": false} {
			token := w.issuerKey.sign(t, "https://ci.example.com", jwt.MapClaims{"aud": "sendling-sds", "repository": "pay/api", "ref": "refs/heads/" + branch})
			got := dial().bearing(token).fetch("billing")
			wantEqual(t, "a job on "+branch+" got "+got, strings.Contains(got, "billing=issued"), granted)
		}
	})
}

func TestADSExample(t *testing.T) {
	t.Parallel()
	u, plane := startUpstream(t, nil), startControlPlane(t)
	plane.set("1", listener{}.resource(), u.cluster(h1).resource())
	p := startProxy(t, localExample(t, "ads.yaml", "{socket_address: {address: 127.0.0.1, port_value: 18000}}", socketAddress(plane.address)))
	p.client(h1).get("/").want(t, 200, "ok")
}
