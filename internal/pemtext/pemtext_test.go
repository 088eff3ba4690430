package pemtext_test

import (
	"crypto"
	"crypto/ecdh"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"math/big"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/sendling/sendling/internal/pemtext"
	"github.com/sendling/sendling/internal/textfile/textfiletest"
)

func sure[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func blockOf(kind string, der []byte) string {
	return string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}))
}

func pkcs8(key crypto.PrivateKey) string {
	return blockOf("PRIVATE KEY", sure(x509.MarshalPKCS8PrivateKey(key)))
}

func selfSigned(key crypto.Signer) string {
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	return blockOf("CERTIFICATE", sure(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)))
}

func newECKey() *ecdsa.PrivateKey { return sure(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)) }

func TestEveryFormOfKeyAsPeopleSaveIt(t *testing.T) {
	t.Parallel()
	ec, rsaKey, ed := newECKey(), sure(rsa.GenerateKey(rand.Reader, 1024)), ed25519.NewKeyFromSeed([]byte(rand.Text() + rand.Text())[:ed25519.SeedSize])
	sec1, pkcs1 := sure(x509.MarshalECPrivateKey(ec)), x509.MarshalPKCS1PrivateKey(rsaKey)
	issuer := selfSigned(newECKey())
	for name, tt := range map[string]struct {
		key  crypto.Signer
		text string
	}{
		"PKCS#1":                 {rsaKey, blockOf("RSA PRIVATE KEY", pkcs1)},
		"PKCS#1, wrongly named":  {rsaKey, blockOf("PRIVATE KEY", pkcs1)},
		"PKCS#8 RSA":             {rsaKey, pkcs8(rsaKey)},
		"PKCS#8 ECDSA":           {ec, pkcs8(ec)},
		"PKCS#8 Ed25519":         {ed, pkcs8(ed)},
		"SEC 1":                  {ec, blockOf("EC PRIVATE KEY", sec1)},
		"SEC 1 after parameters": {ec, blockOf("EC PARAMETERS", []byte{6}) + blockOf("EC PRIVATE KEY", sec1)},
	} {
		clean := selfSigned(tt.key) + tt.text + issuer
		ways := textfiletest.Variants(clean)
		for way, text := range map[string]string{
			"indented":       "\t  " + strings.ReplaceAll(clean, "\n", "\n\t  "),
			"from a page":    strings.NewReplacer("\n", "\u200b\n\u00a0\u00a0", " ", "\u00a0").Replace(clean),
			"double-spaced":  strings.ReplaceAll(clean, "\n", "\r\r\n"),
			"among text":     "0 s:CN=a\n" + strings.ReplaceAll(clean, "-----BEGIN", "Bag Attributes\n    friendlyName: \xe9\n-----BEGIN") + "---\n",
			"joined tightly": strings.ReplaceAll(clean, "-----\n-----BEGIN", "-----\ufeff-----BEGIN"),
		} {
			ways[way] = []byte(text)
		}
		for way, data := range ways {
			pair, faults := pemtext.KeyPair(data, data)
			key, keyErr := pemtext.PrivateKey(data)
			bundle, bundleErr := pemtext.ParseRoots(data)
			if faults != nil || keyErr != nil || bundleErr != nil {
				t.Errorf("%s, %s: %v, %v, %v", name, way, faults, keyErr, bundleErr)
			} else if len(pair.Certificate) != 2 || len(bundle.Certificates) != 2 || pkcs8(key) != pkcs8(tt.key) || pkcs8(pair.PrivateKey) != pkcs8(tt.key) {
				t.Errorf("%s, %s: another key, or %d and %d certificates", name, way, len(pair.Certificate), len(bundle.Certificates))
			}
		}
	}
}

func TestWhatIsNoKeyIsNamed(t *testing.T) {
	t.Parallel()
	key := newECKey()
	text, der := pkcs8(key), sure(x509.MarshalPKCS8PrivateKey(key))
	body := strings.Split(text, "\n")[2]
	for _, tt := range []struct{ text, want string }{
		{" \r\n", "it is empty"},
		{text[:len(text)/2], "cut short"},
		{strings.Replace(text, body+"\n", "", 1), "the key is damaged"},
		{"# " + strings.ReplaceAll(text, "\n", "\n# "), "damaged or cut short"},
		{strings.ReplaceAll(text, "\n", `\n`), `written as \n`},
		{strings.ReplaceAll(text, "\n", " "), "lost its line breaks"},
		{`{"private_key": "` + strings.ReplaceAll(text, "\n", `\n`) + `"}`, "JSON key file"},
		{selfSigned(key) + strings.ReplaceAll(text, "-----", "—–"), "long dashes"},
		{string(textfiletest.Variants(text)["UTF-16"][2:]), "UTF-16 without a byte order mark"},
		{base64.StdEncoding.EncodeToString([]byte(text)), "if it is base64"},
		{"0123456789", "no PEM data"},
		{string(der), "looks like DER"},
		{"\x30\x82\x09\x00\x02\x01\x03\x30\x82", "openssl pkcs12"},
		{"\xfe\xed\xfe\xed\x00", "Java key store"},
		{"ssh-ed25519 AAAA", "an SSH key"},
		{blockOf("OPENSSH PRIVATE KEY", der), "OpenSSH's format"},
		{blockOf("ENCRYPTED PRIVATE KEY", der), "encrypted; decrypt"},
		{strings.Replace(text, "\n", "\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n", 1), "encrypted; decrypt"},
		{blockOf("PUBLIC KEY", sure(x509.MarshalPKIXPublicKey(key.Public()))), "but a public key"},
		{selfSigned(key), "but a certificate"},
		{pkcs8(sure(ecdh.X25519().GenerateKey(rand.Reader))), "kind that is not supported"},
	} {
		if _, err := pemtext.PrivateKey([]byte(tt.text)); err == nil || !strings.Contains(err.Error(), tt.want) || strings.Contains(err.Error(), body[:8]) {
			t.Errorf("error = %v, want one with %q and none of the key", err, tt.want)
		}
	}
}

func TestAPairThatDoesNotMatch(t *testing.T) {
	t.Parallel()
	key := newECKey()
	own, other := selfSigned(key), selfSigned(newECKey())
	for _, tt := range []struct {
		chain string
		part  pemtext.Part
		want  string
	}{{other, pemtext.Key, "does not match the certificate"}, {other + own, pemtext.Chain, "but number 2"}, {pkcs8(key), pemtext.Chain, "but a private key"}} {
		if _, faults := pemtext.KeyPair([]byte(tt.chain), []byte(pkcs8(key))); len(faults) != 1 || faults[0].Part != tt.part || !strings.Contains(faults[0].Cause, tt.want) {
			t.Errorf("faults = %v, want one in part %d with %q", faults, tt.part, tt.want)
		}
	}
}

func TestKeysFromOpenSSL(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("openssl"); err != nil && os.Getenv("CI") == "" {
		t.Skip("openssl is not installed")
	}
	const ec = "openssl ecparam -genkey -name prime256v1"
	for script, want := range map[string]string{
		ec:                                   "",
		ec + " | openssl pkey -text":         "",
		"openssl genpkey -algorithm ed25519": "",
		"openssl genrsa 512":                 "only 512 bits",
		ec + " -param_enc explicit":          "on the named curve",
		ec + " | openssl pkey -outform der":  "looks like DER",
		ec + " | openssl pkey -aes128 -passout pass:word":            "the key is encrypted",
		ec + " | openssl ec -aes128 -passout pass:word":              "the key is encrypted",
		ec + " | openssl pkcs12 -export -nocerts -passout pass:word": "looks like PKCS#12",
	} {
		_, err := pemtext.PrivateKey(sure(exec.CommandContext(t.Context(), "sh", "-c", script).Output()))
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: error = %v, want %q", script, err, want)
		}
	}
}

func TestANoteBetweenBlocksIsNoMarker(t *testing.T) {
	cert := selfSigned(sure(ecdsa.GenerateKey(elliptic.P256(), rand.Reader)))
	if bundle, err := pemtext.ParseRoots([]byte(cert + "END OF LIFE – 2030\n" + cert)); err != nil || len(bundle.Certificates) != 2 {
		t.Errorf("got %d certificates, %v", len(bundle.Certificates), err)
	}
}
